"""The parameters of JAX's primitives, as far as the rules know them.

A new release may add one that changes what a primitive means. Such an op then runs whole.
"""

from collections.abc import Mapping
from typing import Any

# These say how precisely or where an op computes, and never which entries go together.
_ON_ANY_OP = frozenset(
    """accuracy dtype out_dtype out_sharding precision preferred_element_type sharding
    weak_type""".split()  # noqa: SIM905
)
_WINDOWS = "base_dilation padding window_dilation window_dimensions window_strides"
_OF_PRIMITIVES = {
    "approx_top_k": """aggregate_to_topk is_max_k k recall_target reduction_dimension
        reduction_input_size_override""",
    "argmax argmin": "axes index_dtype",
    "bitcast_convert_type convert_element_type": "new_dtype",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate iota": "dimension shape",
    "cond": "branches branches_platforms",
    "conj": "input_dtype",
    "conv_general_dilated": """batch_group_count dimension_numbers feature_group_count lhs_dilation
        padding rhs_dilation window_strides""",
    "copy device_put": "copy_semantics devices dst_spec src_spec srcs",
    "cumlogsumexp cummax cummin cumprod cumsum": "axis reverse",
    "dot_general": "dimension_numbers",
    "dot_product_attention_bwd_wrapper dot_product_attention_fwd_wrapper": """dropout_rate
        is_training layout mask_type scale score_mod seed sliding_window_length variadic_args""",
    "dynamic_slice": "slice_sizes",
    "eig eigh schur svd": """algorithm compute_left_eigenvectors compute_right_eigenvectors
        compute_schur_vectors compute_uv enable_eigvec_derivs full_matrices implementation lower
        select_callable sort_eig_vals sort_eigenvalues subset_by_index""",
    "empty empty2": "memory_space shape",
    "fft": "fft_lengths fft_type",
    "gather": "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    "geqp3 qr": "full_matrices pivoting use_magma",
    "integer_pow": "y",
    "lu_pivots_to_permutation": "permutation_size",
    "micro_batch_sum": "cutting segments",
    "name": "name",
    "ormqr": "left transpose",
    "pad": "padding_config",
    "pallas_call": """compiler_params cost_estimate debug grid_mapping input_output_aliases
        interpret jaxpr mesh metadata name out_avals""",
    "polynomial": "unroll",
    "random_bits random_split raw_bits": "bit_width num_streams shape",
    "random_gamma": "log_space",
    "random_seed random_wrap": "impl",
    "reduce": "computation dimensions jaxpr",
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor": "axes",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reduce_window reduce_window_max reduce_window_min reduce_window_sum": f"""{_WINDOWS} consts
        jaxpr""",
    "reshape": "dimensions new_sizes",
    "rev squeeze": "dimensions",
    "rnn_bwd rnn_fwd": "bidirectional cudnn_allow_tf32 dropout hidden_size input_size num_layers",
    "round": "rounding_method",
    "scan": "ft_in ft_out jaxpr length linear num_carry num_consts reverse unroll",
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": """dimension_numbers
        indices_are_sorted mode unique_indices update_consts update_jaxpr""",
    "select_and_gather_add select_and_scatter select_and_scatter_add": f"""{_WINDOWS} scatter_consts
        scatter_jaxpr select_consts select_jaxpr select_prim""",
    "sharding_constraint": "context_mesh layout unconstrained_dims",
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable num_keys",
    "split stack unstack": "axis sizes",
    "tile": "reps",
    "top_k": "axis is_stable k",
    "transpose": "permutation",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
    "tridiagonal tridiagonal_solve": "lower perturb_singular",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    "xla_metadata_value": "xla_metadata_kvs",
}
_KNOWN = {
    primitive: _ON_ANY_OP.union(names.split())
    for primitives, names in _OF_PRIMITIVES.items()
    for primitive in primitives.split()
}


def are_known(primitive: str, params: Mapping[str, Any]) -> bool:
    return params.keys() <= _KNOWN.get(primitive, _ON_ANY_OP)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many of a scan's inputs are constants, and how many it carries."""
    if "ft_in" not in params:  # Before JAX 0.11.
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)
