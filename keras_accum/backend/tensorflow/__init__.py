"""The TensorFlow backend. Each of its folders imports only those below it in this list.

steps        runs a step on a plan or as it is written, and proves that one is row-wise
emit         writes a program into a graph, as loops on each replica
schedule     makes a program of the classified nodes
classify     turns each traced op into nodes, by its rule
trace        traces the large batch's step, and marks its blocks
window       the parts of the window that depend on TensorFlow
graph        what the phases know of TensorFlow's ops
runtime      replicas, batches, variables and private names
"""
