"""Families of ops by how they behave, where PyTorch's schemas and tags do not say."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Allocation, copies and queries of memory.
MEMORY_OPS = names("""
    empty empty_strided empty_like new_empty new_empty_strided empty_permuted _efficientzerotensor from_file
    copy _copy_from _copy_from_and_resize _to_copy _to_cpu clone _local_scalar_dense _pin_memory record_stream
    resize resize_as _resize_output set as_strided _unsafe_view unsafe_split unsafe_split_with_sizes
    is_set_to is_pinned _has_compatible_shallow_copy_type _fused_sdp_choice _make_dep_token
""")

# Name prefixes of the ops that make nested, sparse, MKL-DNN or quantized tensors.
FOREIGN_LAYOUT_PREFIXES = (
    *("_nested", "_sparse", "_to_sparse", "_spdiags", "sspaddmm", "mkldnn", "to_mkldnn"),
    *("quantize", "dequantize", "_empty_affine", "_empty_per_channel", "_make_per_"),
)

UNTAGGED_POINTWISE = names("""
    abs celu complex elu elu_backward fill floor_divide gelu hardshrink hardshrink_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward heaviside isinf isnan leaky_relu
    leaky_relu_backward masked_fill mish mish_backward polar _prelu_kernel relu rsub silu silu_backward softplus
    softplus_backward softshrink softshrink_backward threshold threshold_backward where zero __lshift__ __rshift__
""")

REDUCTIONS = names("""
    all amax amin aminmax any argmax argmin count_nonzero kthvalue linalg_vector_norm logsumexp max mean median min
    mode nanmedian nansum norm prod std std_mean sum var var_mean
""")

# Ops whose float arguments are plain operands. Such a float may change at every step, so the plan cache's key leaves
# out its value.
ARITHMETIC = names("add sub rsub mul div addcmul addcdiv lerp fill full masked_fill eq ne lt le gt ge")

# Ops that return complex tensors for real inputs.
MAKING_COMPLEX = names("complex view_as_complex polar _fft_r2c linalg_eig _linalg_eigvals")

PRODUCTS = names("mm bmm addmm baddbmm addbmm addmv mv dot vdot")

# Ops that work along `dim`, and treat every other axis alike.
ALONG_A_DIM = names("""
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod cummax cummin _logcumsumexp
    sort topk glu glu_backward cat gather scatter scatter_add scatter_reduce index_select index_add index_copy
    index_fill
""")

# Ops that work on the last few axes and treat the others as a batch, each with the number of those last axes.
TRAILING_AXES = {
    **dict.fromkeys(names("tril triu"), 2),
    **dict.fromkeys(names("reflection_pad1d reflection_pad1d_backward replication_pad1d"), 2),
    **dict.fromkeys(
        names("""
            avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward max_pool2d_with_indices
            max_pool2d_with_indices_backward reflection_pad2d reflection_pad2d_backward replication_pad2d
        """),
        3,
    ),
    **dict.fromkeys(names("avg_pool3d avg_pool3d_backward"), 4),
}

# In-place ops that give the same result if they run twice, so that a failed call can be retried.
IDEMPOTENT = names("""
    fill zero masked_fill masked_scatter index_fill index_copy clamp clamp_min clamp_max hardtanh relu abs tril triu
    ceil floor round trunc sign sgn uniform normal random exponential
""")

# Tensor arguments that hold indices, masks or lengths. They take no part in type promotion.
SELECTORS = names("""
    index indices mask condition offsets offset2bag bag_size maximum_indices sorter repeats input_lengths
    target_lengths lengths pivots LU_pivots
""")

# Arguments that PyTorch lets stay on the CPU beside tensors of a device.
MAY_BE_ON_THE_CPU = names("indices input_lengths target_lengths targets lengths batch_sizes state_steps scalars")

# Ops whose composite kernel only raises, so a backend must register its own.
MUST_BE_OVERRIDDEN = names("aten::convolution_overrideable aten::convolution_backward_overrideable")

# Ops that PyTorch calls on every device except the CPU, and that have no CPU kernel.
DEVICE_ONLY = names("""
    aten::_thnn_fused_lstm_cell aten::_thnn_fused_lstm_cell_backward_impl
    aten::_thnn_fused_gru_cell aten::_thnn_fused_gru_cell_backward
""")
