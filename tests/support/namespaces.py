"""How to call each function that users build layers from, so that each row is by itself."""

import inspect

import keras
from reference import BACKEND, tf

SPACES = {"ops": keras.ops, "ops.image": keras.ops.image}
if BACKEND == "tensorflow":
    SPACES |= {
        "tf.nn": tf.nn,
        "tf.math": tf.math,
        "tf.math.special": tf.math.special,
        "tf.linalg": tf.linalg,
        "tf.image": tf.image,
        "tf.signal": tf.signal,
    }

# From arguments to the functions that take them. The rest take `x` or `x, y`, and any `axis=1`.
ARGUMENTS = {
    "ops": {
        "lambda a, b: a + b, x, axis=1": "associative_scan",
        "x, 'int32'": "cast saturate_cast",
        "w() > 0, lambda: x * w(4), lambda: -x": "cond",
        "0, 3, lambda i, a: ops.tanh(a * w(4)), x": "fori_loop",
        "lambda row: row * w(4), x": "map vectorized_map",
        "lambda a, s: (a + s, a), x, ops.transpose(seq, (1, 0, 2))": "scan",
        "x, [0, 1], [rows, 2]": "slice",
        "x, [0, 1], y[:, :2]": "slice_update",
        "ops.cast(w() > 0, 'int32'), [ops.sin, ops.cos], x": "switch",
        "lambda a, i: i < 3, lambda a, i: (a * w(4), i + 1), (x, 0)": "while_loop",
        "seq, 'b t c -> b c t'": "rearrange",
        "m": """cholesky cholesky_inverse det eig eigh inv pinv qr svd logdet slogdet
            matrix_rank tril triu""",
        "m, 2": "matrix_power",
        "m, m": "solve solve_triangular cdist matmul",
        "wave, 8, 4": "extract_sequences",
        "(seq, seq)": "fft fft2 ifft2 irfft",
        "label, x, 2": "in_top_k",
        "(seq, seq), 6, 2, 6": "istft",
        "wave, 8, 4, 8": "stft",
        "x, 2": "top_k",
        "x[:, :2]": "view_as_complex",
        "c": "view_as_real",
        "image, 2": "adaptive_average_pool adaptive_max_pool space_to_depth",
        "image, 2, 2": "average_pool max_pool",
        "x, w(4), w(4), 1": "batch_normalization",
        "image, w(2, 2, 3, 2)": "conv depthwise_conv",
        "image, w(2, 2, 2, 3)": "conv_transpose",
        "image, w(2, 2, 3, 1), w(1, 1, 3, 2)": "separable_conv",
        "k[:, :2], seq, length * 0 + 2, length + 2": "ctc_loss",
        "volume[..., 0], 2": "depth_to_space",
        "image, image, image": "dot_product_attention",
        "seq[:, :4], (3, 3), 2": "fold",
        "x, [1]": "moments",
        "n, 4": "multi_hot one_hot",
        "label, x": "sparse_categorical_crossentropy",
        "x, 0.5, 0.7": "threshold clip",
        "x, 2, axis=1": "argpartition array_split split repeat roll",
        "n, minlength=4": "bincount",
        "n, k": """bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
            left_shift right_shift""",
        "n": "bitwise_invert bitwise_not",
        "x[:, None], (rows, 2, 4)": "broadcast_to",
        "[x, y]": "column_stack dstack hstack vstack",
        "[x, y], axis=1": "concatenate stack",
        "x[:, :3], y[:, :3]": "cross",
        "m, axis1=1, axis2=2": "diagonal trace swapaxes",
        "x, [0.3, 0.6]": "digitize",
        "x, w(4, 4)": "dot inner",
        "seq, 2": "dsplit hsplit",
        "'btc,bc->bt', seq, x": "einsum",
        "(rows, 2), 1.0": "full",
        "(rows, 2)": "ones zeros",
        "x, 1.0": "full_like",
        "x, y, 3, axis=1": "linspace logspace",
        "v, v + 1, 3": "geomspace",
        "x, (slice(None), 1)": "get_item",
        "x, w(2, 2)": "kron",
        "x, n": "ldexp",
        "v, w(3)": "outer meshgrid",
        "seq, 1, 2": "moveaxis",
        "x, 0.4, axis=1": "nanpercentile nanquantile percentile quantile",
        "x, [[0, 0], [1, 2]]": "pad",
        "x, (-1, 2, 2)": "reshape",
        "image, axes=(1, 2)": "rot90",
        "np.float32([0.3, 0.6]), x": "searchsorted",
        "[b, ~b], [x, y]": "select",
        "x[:, None], axis=1": "squeeze",
        "x, [0, 2], axis=1": "take",
        "x, n, axis=1": "take_along_axis",
        "x, w(4, 2), 1": "tensordot",
        "x, (1, 2)": "tile",
        "label, (2, 2)": "unravel_index",
        "v, 3": "vander",
        "x, 'int32' ": "view",
        "ops.concatenate([x, y]), 2": "vsplit",
        "b, x, y": "where",
        "x, y, 1.0": "psnr",
    },
    "ops.image": {
        "image, ops.concatenate([x, y / 99], 1)": "affine_transform",
        "image, 1, 1, 1, 1": "crop_images pad_images",
        "image, 2": "extract_patches",
        "volume, 2": "extract_patches_3d",
        "image": "gaussian_blur hsv_to_rgb rgb_to_grayscale rgb_to_hsv sobel_edges",
        "image, boxes[:, :4, :2], boxes[:, :4, 2:]": "perspective_transform",
        "ops.image.extract_patches(image, 2), (2, 2), output_size=(6, 6)": "reconstruct_patches",
        "image, (4, 8)": "resize",
        "image, image**2, filter_size=3": "ssim",
    },
    "tf.nn": {
        "image": "local_response_normalization",
        "volume[..., 0], 2": "depth_to_space",
        "image, 2": "space_to_depth",
        "image, [2, 2], [[0, 0], [0, 0]]": "space_to_batch",
        "k[:, :2], seq, length * 0 + 2, length + 2, False": "ctc_loss",
        "w(4, 3), n": "embedding_lookup",
        "image, w(3), w(3), w(3), w(3), 0.1, True": "batch_norm_with_global_normalization",
        "x, w(4), w(4), w(4), w(4), 0.1": "batch_normalization",
        "image, w(2, 2, 3, 2), [1] * 4, 'SAME'": "depthwise_conv2d conv2d",
        "x, [1]": "moments sufficient_statistics",
        "x, [1], y": "weighted_moments",
        "2.0, x, y, None": "normalize_moments",
        "image, w(2, 2, 3, 1), w(1, 1, 3, 2), [1] * 4, 'SAME'": "separable_conv2d",
        "x, y": "sigmoid_cross_entropy_with_logits",
        "x, y, 2.0": "weighted_cross_entropy_with_logits",
        "v": "compute_average_loss",
        "x, 2": "top_k",
        "image, w(2, 2, 3, 2), 2, 'SAME'": "atrous_conv2d",
        "image, w(2, 2, 2, 3), tf.stack([rows, 6, 6, 2]), 2, 'SAME'": "atrous_conv2d_transpose",
        "image, 2, 2, 'SAME'": "avg_pool avg_pool2d max_pool max_pool2d max_pool_with_argmax",
        "seq, 2, 2, 'SAME'": "avg_pool1d max_pool1d",
        "volume, 2, 2, 'SAME'": "avg_pool3d max_pool3d",
        "x, w(4)": "bias_add",
        "seq, w(2, 4, 2), 1, 'SAME'": "conv1d",
        "seq, w(2, 2, 4), tf.stack([rows, 6, 2]), 1": "conv1d_transpose",
        "image, w(2, 2, 2, 3), [rows, 6, 6, 2], 1, 'SAME'": "conv2d_transpose conv_transpose",
        "volume, w(2, 2, 2, 2, 2), [1] * 5, 'SAME'": "conv3d",
        "volume, w(2, 2, 2, 2, 2), [rows, 4, 4, 4, 2], 1": "conv3d_transpose",
        "image, w(2, 2, 3, 2)": "convolution",
        "image, [2, 2, 3, 1], image, [1] * 4, 'SAME'": "depthwise_conv2d_backprop_filter",
        "tf.shape(image), w(2, 2, 3, 1), image, [1] * 4, 'SAME'": "depthwise_conv2d_backprop_input",
        "image, w(2, 2, 3), [1] * 4, 'SAME', 'NHWC', [1] * 4": "dilation2d erosion2d",
        "x, 0.0": "dropout",
        "label, x, 2": "in_top_k",
        "image, (2, 2), 'AVG'": "pool",
        "label, x": "sparse_softmax_cross_entropy_with_logits",
        "image, (2, 2), 'VALID', lambda a, *_: a * 2": "with_space_to_batch",
    },
    "tf.math": {
        "x, y, x": "betainc",
        "n, axis=-1, minlength=4, maxlength=4": "bincount",
        "label, length - 1, 4": "confusion_matrix",
        "[x, y]": "accumulate_n add_n",
        "b, ~b": "logical_and logical_or logical_xor",
        "b": "logical_not",
        "b, axis=1": "reduce_all reduce_any",
        "x * 0 + 1, y": "polygamma",
        "x + 2, y": "zeta",
        "x + 1": "acosh",
        "[v, v], v": "polyval",
        "2.0, x": "scalar_mul",
        "x, label, 4": """unsorted_segment_max unsorted_segment_min unsorted_segment_prod
            unsorted_segment_sum unsorted_segment_mean unsorted_segment_sqrt_n""",
    },
    "tf.math.special": {},
    "tf.linalg": {
        "m, 1, 0": "band_part",
        "m": """cholesky det inv lu qr sqrtm diag_part matrix_transpose adjoint expm logdet
            matrix_rank pinv slogdet eig eigh eigvals eigvalsh svd trace""",
        "tf.cast(m, 'complex64')": "logm",
        "m, m": """solve cholesky_solve lstsq triangular_solve matmul tridiagonal_matmul
            tridiagonal_solve banded_triangular_solve""",
        "x[:, :3], y[:, :3]": "cross",
        "m, x[:, :3]": "set_diag matvec",
        "[x, y]": "global_norm",
        "*tf.linalg.lu(m)": "lu_matrix_inverse lu_reconstruct",
        "*tf.linalg.lu(m), m": "lu_solve",
        "3, batch_shape=[rows]": "eye",
        "seq, w(4, 2), 1": "tensordot",
        "'btc,cd->btd', seq, w(4, 2)": "einsum",
    },
    "tf.image": {
        "image": """hsv_to_rgb rgb_to_hsv flip_left_right flip_up_down image_gradients
            per_image_standardization rgb_to_grayscale rgb_to_yiq rgb_to_yuv rot90 sobel_edges
            total_variation transpose yiq_to_rgb yuv_to_rgb""",
        "image, [1, 2, 2, 1], [1] * 4, [1] * 4, 'SAME'": "extract_patches",
        "image, 0.5": """adjust_brightness adjust_contrast adjust_gamma adjust_hue
            adjust_saturation central_crop""",
        "boxes[:, :, None], boxes, 2, 3": "combined_non_max_suppression",
        "image, 'uint8'": "convert_image_dtype",
        "image, boxes[:, 0], tf.range(rows), (2, 2)": "crop_and_resize",
        "image, 1, 1, 2, 2": "crop_to_bounding_box",
        "image, boxes, [[1.0, 0, 0]]": "draw_bounding_boxes",
        "image, (2, 2), x[:, :2], noise='zero'": "extract_glimpse",
        "image[..., :1]": "grayscale_to_rgb",
        "image, 1, 1, 8, 8": "pad_to_bounding_box",
        "image, image**2, 1.0": "psnr",
        "image, (4, 8)": "resize",
        "image, 4, 8": "resize_with_crop_or_pad resize_with_pad",
        "image, image**2, 1.0, 3": "ssim",
        "image, image**2, 1.0, (0.5, 0.5), 3": "ssim_multiscale",
        "image, 0.2, (1, 2)": "stateless_random_brightness stateless_random_hue",
        "image, 0.2, 0.4, (1, 2)": "stateless_random_contrast stateless_random_saturation",
        "image, (1, 2)": "stateless_random_flip_left_right stateless_random_flip_up_down",
        "image, [rows, 3, 3, 3], (1, 2)": "stateless_random_crop",
    },
    "tf.signal": {
        "c": "fft fft2d fft3d ifft ifft2d ifft3d irfft irfft2d irfft3d",
        "volume": "rfft2d rfft3d",
        "wave": "dct idct",
        "wave, 1": "fftshift ifftshift",
        "seq, 2": "overlap_and_add",
        "wave, 8, 4": "frame stft",
        "seq": "inverse_mdct",
        "c, 6, 2, 6": "inverse_stft",
        "wave, 8": "mdct",
    },
}

# They take no tensor with rows, or are no ops.
WITHOUT_ROWS = {
    "ops": """convert_to_numpy custom_gradient dtype grad is_tensor jvp ndim vectorize arange
        bartlett blackman empty empty_like eye hamming hanning identity kaiser tri""",
    "tf.nn": "scale_regularization_loss",
    "tf.math": "sobol_sample",
    "tf.signal": """linear_to_mel_weight_matrix inverse_stft_window_fn hamming_window hann_window
        kaiser_bessel_derived_window kaiser_window vorbis_window""",
}
# They are made for one image, matrix or list of boxes, so a batch goes through `map_fn`.
UNBATCHED = {
    "ops": "lstsq lu_factor",
    "ops.image": "map_coordinates scale_and_translate",
    "tf.linalg": "eigh_tridiagonal",
    "tf.image": """adjust_jpeg_quality decode_and_crop_jpeg decode_bmp decode_gif decode_image
        decode_jpeg decode_jxl decode_png decode_webp encode_jpeg extract_jpeg_shape is_jpeg
        non_max_suppression non_max_suppression_overlaps non_max_suppression_with_scores
        random_jpeg_quality stateless_random_jpeg_quality sample_distorted_bounding_box
        stateless_sample_distorted_bounding_box""",
}
# They cannot be traced unless the number of rows is known, so they are planned at fixed rows.
NEED_THE_ROWS = {
    "ops": "gcd isin lcm unfold",
    "ops.image": "elastic_transform",
    "tf.nn": "approx_max_k approx_min_k",
}
# Their draws go on from call to call, and their stateless twins have the same ops.
STATEFUL = {
    "tf.image": """random_brightness random_contrast random_flip_left_right random_flip_up_down
        random_hue random_saturation random_crop""",
}
# They mix rows, or have no rule. The docs list them.
WHOLE = {
    "ops": """corrcoef correlate cov ctc_decode diag diagflat flipud histogram scatter
        scatter_update unique segment_max segment_min segment_prod segment_sum""",
    "tf.nn": """all_candidate_sampler compute_accidental_hits fixed_unigram_candidate_sampler
        learned_unigram_candidate_sampler collapse_repeated ctc_beam_search_decoder
        ctc_greedy_decoder ctc_unique_labels fractional_avg_pool fractional_max_pool
        isotonic_regression embedding_lookup_sparse safe_embedding_lookup_sparse nce_loss
        sampled_softmax_loss""",
    "tf.math": """invert_permutation is_non_decreasing is_strictly_increasing segment_max
        segment_mean segment_min segment_prod segment_sum""",
    "tf.linalg": "tensor_diag tensor_diag_part",
    "tf.image": "encode_png generate_bounding_box_proposals non_max_suppression_padded",
    "tf.signal": "fftnd ifftnd irfftnd rfftnd",
}


def cases():
    """A function that no table names must take `x`, so a new one cannot be forgotten."""
    seen = set()
    for space, module in SPACES.items():
        tables = WITHOUT_ROWS, UNBATCHED, NEED_THE_ROWS, STATEFUL, WHOLE
        left_out = {name for table in tables for name in table.get(space, "").split()}
        given = {name: text for text, names in ARGUMENTS[space].items() for name in names.split()}
        for name, function in vars(module).items():
            if inspect.isfunction(function) and function not in seen and not name.startswith("_"):
                seen.add(function)
                if name not in left_out:
                    yield f"{space}.{name}({given.get(name) or _usual(function)})"


def _usual(function):
    parameters = inspect.signature(function).parameters
    needed = [p for p in parameters.values() if p.default is p.empty and p.name != "axis"]
    count = sum(p.kind is not p.VAR_KEYWORD for p in needed)
    return ", ".join(["x", "y"][: max(count, 1)] + ["axis=1"] * ("axis" in parameters))
