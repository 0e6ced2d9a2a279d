"""Every primitive of the installed JAX has a rule, or a reason here to have none.

A new release of JAX that brings another one fails this test. Until it has a rule, it runs whole.
"""

import functools

from reference import run_python

from keras_accum.backend.jax.classify import table

WITHOUT_A_RULE = {
    "It is a call, and the graph has its body in its place.": """call_hi_primitive closed_call
        composite custom_jvp_call custom_linear_solve custom_vjp_call custom_vmap_call eval_jaxpr
        jit platform_index remat2 reshard xla_metadata_call""",
    "It is cut by way of its bodies.": "cond while",
    "It exists only while JAX transforms or lowers a function.": """accum_grad_in_ref call
        call_hi_primitive_linearized create_linear custom_jvp_call_jaxpr
        custom_lin dot_product_attention_bwd dot_product_attention_fwd from_edtype
        iota_2x32_shape raw_bits remat_opt to_edtype unreachable zeros_like""",
    "It stands for a symbolic size, and a planned step has none.": """dim_as_value dimension_size
        shape_assertion""",
    "No trace shows its code. `row_wise` vouches for it.": """call_exported cudnn_fusion
        custom_partitioning ffi_call linear_call pure_callback tpu_custom_call""",
    "It has an effect or keeps one in order, which must happen once.": """addupdate after_all
        box_get box_set check create_token dce_sink debug_callback debug_print empty_ref free_ref
        freeze get inspect_sharding io_callback log_extend log_read new_box new_log new_ref pin
        program_order run_state swap tie unpin""",
    "It places a whole array on devices, or exchanges between them.": """add_dependency
        all_gather all_gather_done all_gather_invariant all_gather_reduced
        all_gather_reduced_start all_gather_start all_to_all all_to_all_done all_to_all_start
        axis_index dynamic_update_slice_async_done dynamic_update_slice_async_start
        layout_constraint pbroadcast pbroadcast_done pbroadcast_dynamic pbroadcast_start pmax
        pmax_scatter pmin pmin_scatter ppermute ppermute_done ppermute_start precv preduced psend
        psum psum_done psum_invariant psum_invariant_start psum_start pvary pxor
        ragged_all_to_all reduce_scatter reduce_scatter_done reduce_scatter_start
        reduced_vary_cast reduced_vary_cast_p relayout shard_map unreduced_pmax unreduced_pmin
        unreduced_psum unreduced_psum_start unreduced_reduce_scatter
        unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p""",
    "It belongs within a Pallas kernel.": """bitcast broadcast_to conv core_map custom_fusion delay
        dma_start dma_wait einshape_lo emit_pipeline get_barrier_semaphore get_global
        has_memory_space jaxpr_call masked_load masked_swap matmul_acc_lhs matmul_lhs_fifo
        matmul_pop matmul_pop_fifo matmul_push_rhs mpmd_map multiple_of num_programs pack_dtype
        pack_elementwise pipeline_body prng_join prng_random_bits prng_seed prng_split program_id
        reciprocal remove_memory_space request_p_state roll run_scoped semaphore_read
        semaphore_signal semaphore_wait stochastic_round trace_value unpack_dtype
        unpack_elementwise with_memory_space_constraint""",
    "It takes a sparse matrix, whose entries do not lie by rows.": """bcoo_dot_general
        bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices bcoo_spdot_general
        bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general bcsr_extract
        bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_spmm coo_spmv
        coo_todense csr_fromdense csr_matmat csr_matvec csr_spmm csr_spmv csr_todense spsolve
        todense""",
    "Its numbers depend on the shape of the whole draw.": "rng_bit_generator rng_uniform",
    "Its scales or groups can span rows.": """dot_general_ext dot_product_attention_fp8_bwd
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
        dot_product_attention_fp8_fwd_wrapper ragged_dot_general scaled_dot scaled_matmul
        scaled_matmul_wrapper""",
    "It moves a whole array between processes.": """global_array_to_host_local_array
        host_local_array_to_global_array""",
    "It takes one matrix, and mixes its rows.": "cholesky_update symmetric_product",
}
# These have rules, and JAX 0.10 does not have them yet.
NEWER = """acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2 log2p1 one_minus_square
    polynomial random_gamma_grad random_poisson sinpi tanpi xla_metadata_value"""


LISTING = """
import gc, jax.experimental.rnn, keras_accum
from jax.extend.core import Primitive
print("Primitives:", *(each.name for each in gc.get_objects() if isinstance(each, Primitive)))
"""


@functools.cache
def installed():
    """Those that Keras loads. Other tests may have loaded libraries with more."""
    return set(run_python("-c", LISTING).rpartition("Primitives:")[2].split())


def test_each_primitive_has_a_rule_or_a_reason():
    excused = set(" ".join(WITHOUT_A_RULE.values()).split())
    assert installed() - table.RULES.keys() - excused == set()
    assert table.RULES.keys() & excused == set()


def test_each_rule_is_for_a_primitive_that_exists():
    assert table.RULES.keys() - installed() <= set(NEWER.split())
