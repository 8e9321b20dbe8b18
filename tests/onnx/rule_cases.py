"""Uses of each operation that has a rule, with settings drawn from a seeded generator.

A case takes the generator, and returns a function and a spec for each of its arguments. A spec is
a kind of `values` and then sizes, where a letter is a size that the test chooses, from 3 to 7.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CASES = {}


def case(rules):
    """Registers a case, with the rules that its static and dynamic forms must use between them."""

    def register(make):
        CASES[make.__name__] = (make, rules.split())
        return make

    return register


def values(kind, shape, rng):
    if kind == "float":
        return rng.normal(size=shape).astype(np.float32)
    if kind == "odd":  # Ties, halves, tiny and huge numbers, infinities and NaN.
        odd = [0, 1, -1, 0.5, -2.5, 1e-9, -1e-20, 3e9, -3e9, np.inf, -np.inf, np.nan]
        plain = 3 * rng.normal(size=shape)
        return np.where(rng.random(shape) < 0.5, rng.choice(odd, shape), plain).astype(np.float32)
    if kind == "index":  # Negative, and out of range on both sides.
        return rng.integers(-10, 10, shape).astype(np.int32)
    if kind == "bool":
        return rng.random(shape) < 0.5
    limits = np.iinfo(kind)
    edges = np.array([0, 1, -1, 2, 7, 31, 32, limits.min, limits.max]).astype(kind)
    anything = rng.integers(limits.min, limits.max, shape, kind)
    return np.where(rng.random(shape) < 0.6, rng.choice(edges, shape), anything)


def ints(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


@case("abs ceil floor sign negate sqrt rsqrt cbrt is_finite round_nearest_even round_nearest_afz")
def plain_functions(rng):
    names = "abs ceil floor sign neg sqrt rsqrt cbrt is_finite round"
    return lambda x: [jnp.round(x), *(getattr(lax, n)(x) for n in names.split())], "odd a b 8"


@case("exponential exponential_minus_one log log_plus_one tanh chlo.erf")
def transcendental_functions(rng):
    names = "exp expm1 log log1p tanh erf erfc logistic asinh"
    return lambda x: [getattr(lax, n)(x) for n in names.split()], "odd a b 8"


@case("exponential_minus_one log_plus_one")
def small_arguments_keep_their_digits(rng):
    return lambda x: (jnp.expm1(x * 1e-7) * 1e7, jnp.log1p(x * 1e-7) * 1e7), "float a b"


@case("sine cosine tan")
def trigonometry(rng):
    return lambda x: (jnp.sin(9 * x), jnp.cos(9 * x), jnp.tan(x / 3), jnp.arcsin(x)), "float a b"


@case("add subtract multiply divide maximum minimum power atan2 remainder clamp")
def float_arithmetic(rng):
    def fn(x, y):
        names = "add sub mul div max min pow atan2 rem"
        return [lax.clamp(-1.0, x, y), *(getattr(lax, n)(x, y) for n in names.split())]

    return fn, "odd a b 8", "odd a b 8"


def _integer_arithmetic(x, y):
    names = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor lt ge ne"
    names += " shift_left shift_right_logical shift_right_arithmetic"
    return [-x, ~x, jnp.where(x > y, x, 3), *(getattr(lax, n)(x, y) for n in names.split())]


@case("divide remainder and or xor not shift_left shift_right_logical shift_right_arithmetic")
def int32_arithmetic(rng):
    return _integer_arithmetic, "int32 a b 8", "int32 a b 8"


@case("divide")
def other_integer_arithmetic(rng):
    def fn(*xs):
        return [_integer_arithmetic(x, x[::-1]) for x in xs]

    return fn, "uint32 a 30", f"{pick(rng, 'int8', 'int16')} a 30", f"uint{pick(rng, 8, 16)} a 30"


@case("compare select")
def comparisons_and_logic(rng):
    def fn(x, y, p, q):
        tests = [getattr(lax, n)(x, y) for n in ("eq", "ne", "lt", "le", "gt", "ge")]
        logic = [p & q, p | q, p ^ q, ~p, p < q, lax.max(p, q), jnp.where(x > 0, p, q)]
        return tests, logic, lax.select(p[0, 0], x, y)

    return fn, "odd a b", "odd a b", "bool a b", "bool a b"


@case("convert")
def conversions(rng):
    def fn(*xs):
        dtypes = ("bool", "int8", "uint8", "int32", "uint32", "float32", "float16")
        return [x.astype(dtype) for x in xs for dtype in dtypes], xs[0].astype(jnp.bfloat16)

    return fn, "odd a 20", "int32 a 20", "uint8 a", "bool a"


@case("bitcast_convert")
def bit_casts(rng):
    def fn(x, y):
        cast = lax.bitcast_convert_type
        return cast(x, jnp.int32), cast(x, jnp.float32), cast(y, jnp.float16), cast(y, jnp.bfloat16)

    return fn, "uint32 a 50", "int16 a 50"


@case("bitcast_convert")
def bits_of_floats(rng):
    def fn(bits, odd):
        cast = lax.bitcast_convert_type
        x = jnp.concatenate([cast(bits, jnp.float32), odd])
        x = jnp.where(jnp.isnan(x), 2.0, x)
        halves = [cast(x.astype(dtype), jnp.int16) for dtype in (jnp.float16, jnp.bfloat16)]
        whole = cast(x, jnp.uint32), cast(x, jnp.int32)
        return whole, halves, jnp.copysign(x, x[::-1]), jnp.copysign(odd, -1)

    return fn, "uint32 a 50", "odd b 50"


@case("bitcast_convert while")
def sampling(rng):
    def fn(key, logits):
        key = jax.random.wrap_key_data(key)
        return jax.random.categorical(key, logits), jax.random.normal(key, logits.shape)

    return fn, "uint32 2", "float a b"


@case("iota")
def sixteen_bit_floats_are_rounded_where_jax_rounds(rng):
    def fn(x):
        found = []
        for dtype in (jnp.bfloat16, jnp.float16):
            y, steps = x.astype(dtype), jnp.arange(3000, dtype=dtype)
            draws = jax.random.categorical(jax.random.key(1), y)
            found += [(y * y + y) * y, (y * y).astype("f"), (y + 300) * y, steps % 7, draws]
        return found

    return fn, "float a 200"


@case("reduce_precision")
def reduced_precision(rng):
    formats = (5, 10), (8, 7), (4, 3), (8, 23), (2, 1)
    return lambda x: [lax.reduce_precision(x * 64, *f) for f in formats], "odd a b 9"


@case("constant")
def constants(rng):
    tables = [values(kind, (3, 40), rng) for kind in ("odd", "bool", "uint32", "int8")]
    tables += [tables[0].astype(jnp.bfloat16), tables[0].clip(-9, 9).astype(np.float16)]
    tables += [tables[0][:, :20].astype(jnp.bfloat16)]  # MLIR prints a short one as numbers.
    tables += [np.full((3, 40), value) for value in (True, np.uint32(2**32 - 1), np.int8(-3))]
    return lambda i: [jnp.asarray(table)[i % 3] for table in tables], "index a"


_COMPLEX = "add broadcast_in_dim complex concatenate constant convert dynamic_broadcast_in_dim "
_COMPLEX += "dynamic_gather dynamic_reshape dynamic_slice exponential gather imag multiply negate "
_COMPLEX += "real real_dynamic_slice reshape select slice subtract transpose"


@case(" ".join(f"{name}:complex64" for name in _COMPLEX.split()))
def complex_numbers(rng):
    table = (rng.normal(size=(70, 2)) @ [1, 1j]).astype(np.complex64)

    def fn(x, y, i):
        z = lax.complex(x, y)
        turned = z * jnp.exp(1j * y - 0.5) + jnp.asarray(table)[i, None] - z.conj()[::2].T[0, 0]
        moved = jnp.concatenate([-z.T.reshape(1, -1), z[i].reshape(1, -1)])
        window = lax.dynamic_slice(z, i[:2], (2, 2)) * table[:2]
        scanned = lax.scan(lambda c, row: (c, (z[0] * row).imag), 0, x)[1]
        return [(w.real, w.imag) for w in (turned, moved, window, jnp.where(x > 0, z, 2j))], scanned

    return fn, "float a b", "float a b", "index a"


_COMPLEX = "abs divide dot_general dynamic_pad dynamic_update_slice pad reduce reverse scatter"


@case(" ".join(f"{name}:complex64" for name in _COMPLEX.split()))
def complex_products_sums_and_quotients(rng):
    def fn(x, y, i):
        z = lax.complex(x, y)
        padded = jnp.pad(z, 1), jnp.pad(z, (0, z.shape[0]))
        written = z.at[i].add(1j), lax.dynamic_update_slice(z, z[:1, :2], i[:2])
        found = z @ z.T, z.sum(0), z / (z[::-1] + 3), jnp.flip(z), *padded, *written
        return [(w.real, w.imag) for w in found], abs(z * 1e30) / 1e30

    return fn, "float a b", "float a b", "index a"


@case("fft:complex64")
def fourier_transforms(rng):
    def fn(x):
        z = jnp.fft.rfft(x)
        found = z, jnp.fft.rfft2(x), jnp.fft.fft(x, axis=1), jnp.fft.ifft2(z), jnp.fft.fft(x[0, 0])
        back = [jnp.fft.irfft(z * 1j, n) for n in (2, 8, 9)], jnp.fft.irfft2(z)
        return [(w.real, w.imag) for w in found], back

    return fn, f"float a {pick(rng, 3, 4)} {pick(rng, 7, 10, 16)}"


def _matrices(x, y):
    positive = x @ x.mT + jnp.eye(x.shape[-1])
    a = positive[:, ::-1]  # Far from singular, and in need of pivoting.
    solves = [
        lax.linalg.triangular_solve(positive, x, left_side=left, lower=lower, transpose_a=swap)
        for left, lower, swap in itertools.product((False, True), repeat=3)
    ]
    factors = jnp.linalg.cholesky(positive), jnp.linalg.cholesky(-positive)
    determinants = jnp.linalg.slogdet(a), jnp.linalg.det(x.at[:, 0].set(0))
    found = jnp.linalg.inv(a), jnp.linalg.solve(a, y), lax.linalg.lu(y)
    return found, determinants, factors, solves


@case("lapack_sgetrf_ffi lapack_spotrf_ffi lapack_strsm_ffi")
def linear_algebra(rng):
    n = pick(rng, 4, 5, 8)
    return _matrices, f"float a {n} {n}", f"float a {n} 2"


@case("broadcast_in_dim dynamic_broadcast_in_dim iota dynamic_iota get_dimension_size")
def broadcasts(rng):
    places, axis = sorted(rng.permutation(4)[:2].tolist()), pick(rng, 0, 1, 2, 3)

    def fn(x, column):
        shape = [2] * 4
        shape[places[0]], shape[places[1]] = x.shape
        spread, steps = (
            lax.broadcast_in_dim(x, shape, places),
            lax.broadcasted_iota("f", shape, axis),
        )
        return spread, spread + steps, steps * 2, column + x[:1], jnp.full_like(x, x.shape[1])

    return fn, "float a b", "float a 1"


@case("reshape dynamic_reshape transpose reverse concatenate")
def rearranging(rng):
    order, axis = rng.permutation(3).tolist(), pick(rng, 0, 1, 2)

    def fn(x):
        joined = jnp.concatenate([x, jnp.flip(x, order[:2]), x[:0] if axis == 0 else x], axis)
        return x.T.transpose(order).reshape(2, -1), joined, jnp.roll(x, 2, axis), jnp.tile(x, 2)

    return fn, "float a b 4"


@case("slice real_dynamic_slice")
def slices(rng):
    starts, strides = ints(rng, 0, 2, 3), ints(rng, 1, 3, 3)

    def fn(x):
        stops = [size - 1 for size in x.shape]
        return lax.slice(x, starts, stops, strides), x[:, -1], x[::-2, 1:], x[..., :0]

    return fn, "float a b 5"


@case("pad dynamic_pad")
def pads(rng):
    config = [(*ints(rng, -1, 2, 2), pick(rng, 0, 0, 1, 2)) for _ in range(3)]

    def fn(x, flags):
        by_size = [(x.shape[1], -1, 0), (-x.shape[1] - 1, x.shape[0], 0), (0, 0, x.shape[0])]
        return lax.pad(x, 7.0, config), lax.pad(x, -1.0, by_size), jnp.pad(flags, 1)

    return fn, "float a b 4", "bool a"


@case("dynamic_slice")
def dynamic_slices(rng):
    window = ints(rng, 1, 3, 3)

    def fn(x, i, far):
        return (
            lax.dynamic_slice(x, i, window),
            lax.dynamic_slice(x, far, window),
            lax.dynamic_slice_in_dim(x, i[0], 2, axis=1),
            x[i[1]],
        )

    return fn, "float a b 3", "index 3", "uint32 3"


@case("dynamic_update_slice")
def dynamic_updates(rng):
    def fn(x, block, i):
        row = lax.dynamic_update_slice_in_dim(x, -x[:, :1], i[0], axis=1)
        whole = lax.dynamic_update_slice(x[0, 0], x[1, 1], i[:1])
        return lax.dynamic_update_slice(x, block, i), row, whole

    return fn, "float a b 3", "float {} {} {}".format(*ints(rng, 1, 3, 3)), "index 3"


@case("gather dynamic_gather")
def indexing(rng):
    mode = pick(rng, "clip", "fill")

    def fn(x, i, j):
        along = jnp.take_along_axis(x, j[:, :, None], axis=1, mode=mode)
        paired = jax.vmap(lambda rows, k: rows[k])(x, j)
        return x[j], x[:, i], x[i, :, i], x[1:, i, :2], jnp.take(x, j, 2, mode=mode), along, paired

    return fn, "float a b 4", "index c", "index a c"


def _window_settings(rng):
    """For an operand [a, b, 3, 4] and indices [c, a, n]: which axes go how, and the window."""
    batched = rng.random() < 0.5
    free = [1, 2, 3] if batched else [0, 1, 2, 3]
    indexed = tuple(rng.permutation(free)[: pick(rng, 1, 2, 3)].tolist())
    dropped = tuple(axis for axis in free if rng.random() < 0.4)
    kept = [axis for axis in free if axis not in dropped]
    window = [pick(rng, 1, 2, 3) if axis in kept else 1 for axis in range(4)]
    places = tuple(sorted(rng.permutation(len(kept) + 2)[: len(kept)].tolist()))
    return (places, dropped, indexed, *([(0,), (1,)] if batched else [])), window


@case("gather")
def general_gather(rng):
    numbers, window = _window_settings(rng)

    def fn(x, i):
        modes = ("clip", "fill", "promise_in_bounds")
        dims = lax.GatherDimensionNumbers(*numbers)
        return [lax.gather(x, i // 3, dims, window, mode=mode) for mode in modes]

    return fn, "float a b 3 4", f"index c a {len(numbers[2])}"


@case("scatter")
def general_scatter(rng):
    numbers, window = _window_settings(rng)

    def fn(x, i):
        i = i // 4 + 1
        updates = lax.gather(x * x, i, lax.GatherDimensionNumbers(*numbers), window, mode="clip")
        return lax.scatter_add(x, i, updates, lax.ScatterDimensionNumbers(*numbers), mode="drop")

    return fn, "float a b 3 4", f"index c a {len(numbers[2])}"


@case("scatter")
def indexed_updates(rng):
    mode = pick(rng, "clip", "drop")

    def fn(x, i, y, flags):
        kinds = ("add", "subtract", "multiply", "min", "max")
        combined = [getattr(x.at[i], kind)(y, mode=mode) for kind in kinds]
        written = x.at[:, i].set(5, mode=mode), x.at[1, :2].set(0), flags.at[i].max(True)
        return combined, written, jnp.bincount(i, length=4), x.at[i + 99].set(y)

    return fn, "float a b", "index c", "odd c b", "bool a"


@case("dot_general")
def products(rng):
    def some(letters):
        return [letter for letter in letters if rng.random() < 0.6]

    batch, summed, left, right = some("ad"), some("be"), some("cf"), some("gh")
    sides = [rng.permutation([*batch, *summed, *own]).tolist() for own in (left, right)]
    dims = [[[side.index(axis) for axis in axes] for side in sides] for axes in (summed, batch)]
    sizes = {"d": "2", "e": "3", "f": "1", "g": "c", "h": "2"}
    specs = [" ".join(["float", *(sizes.get(axis, axis) for axis in side)]) for side in sides]

    def fn(x, y, i):
        narrow = jnp.matmul(i, i.T, preferred_element_type=jnp.int32)
        return lax.dot_general(x, y, dims), narrow, i @ i.T

    return fn, *specs, "int8 a 3"


def _convolution(rng, input_dilation):
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 2)
    settings = {
        "window_strides": ints(rng, 1, 3, rank),
        "rhs_dilation": (pick(rng, 1, 2), *[1] * (rank - 1)),
        "lhs_dilation": input_dilation[:rank],
        "feature_group_count": groups,
    }
    letters = "HWD"[:rank]
    layouts = ["".join(rng.permutation(list(ends + letters))) for ends in ("NC", "IO", "NC")]
    sizes = {"N": "a", "C": "4", "H": "b", "W": "c", "D": "4", "I": str(4 // groups), "O": "6"}
    window = dict(zip("HWD", map(str, ints(rng, 1, 3, 3)), strict=True))
    padding = [(pick(rng, -1, 0, 1, 3), pick(rng, 3, 4)) for _ in range(rank)]

    def fn(x, kernel):
        return [
            lax.conv_general_dilated(x, kernel, padding=p, dimension_numbers=layouts, **settings)
            for p in ([padding] if max(input_dilation) > 1 else [padding, "SAME"])
        ]

    x_spec = " ".join(["float", *(sizes[axis] for axis in layouts[0])])
    return fn, x_spec, " ".join(["float", *((sizes | window)[axis] for axis in layouts[1])])


@case("convolution")
def convolutions(rng):
    return _convolution(rng, (1, 1, 1))


@case("convolution")
def convolutions_of_bytes(rng):
    def fn(*xs):
        return [
            lax.conv(x, x[:3, :, :2], (2,), "SAME", preferred_element_type=dtype)
            for x in xs
            for dtype in (jnp.int32, None)
        ]

    return fn, "int8 a 40 b", "uint8 a 3 b"


@case("convolution reduce_window")
def windows_longer_than_the_input(rng):
    def fn(x):
        found = []
        for size, stride in ((5, 2), (8, 3), (12, 1)):
            window = (1, size, 1), (1, stride, 1), "VALID"
            found += [lax.reduce_window(x, -np.inf, lax.max, *window)]
            found += [lax.reduce_window(x, 0.0, lax.add, *window)]
            found += [lax.conv(x.mT, jnp.ones((1, 2, size)), (stride,), "VALID")]
        return found

    return fn, "float a b 2"


@case("dynamic_conv")
def padding_that_depends_on_a_size(rng):
    return lambda x, k: lax.conv(x, k, (2,), "SAME"), "float a 2 b", f"float 3 2 {pick(rng, 2, 3)}"


@case("convolution")
def transposed_convolutions(rng):
    return _convolution(rng, (pick(rng, 2, 3), *ints(rng, 1, 2, 2)))


@case("reduce")
def reductions(rng):
    axes = tuple(sorted(rng.permutation(3)[: pick(rng, 1, 2, 3)].tolist()))

    def fn(x, odd, i, flags):
        floats = x.sum(axes), x.prod(axes), odd.max(axes), odd.min(axes), x[:0].sum(0)
        integers = i.sum(axes), i.prod(axes), i.max(axes), jnp.bitwise_xor.reduce(i, 0)
        custom = lax.reduce(x, -np.inf, jnp.logaddexp, axes), lax.reduce(x, 1.0, lax.max, axes)
        return floats, integers, custom, flags.any(axes[:1]), flags.all(axes[:1])

    return fn, "float a b 2", "odd a b 2", "int32 a b 2", "bool a b 2"


@case("reduce")
def argmax_and_argmin(rng):
    axis = pick(rng, 0, 1, None)
    return (
        lambda *xs: [(x.argmax(axis), x.argmin(axis)) for x in xs],
        "odd a b",
        "bool a b",
        "uint32 a b",
    )


@case("reduce_window dynamic_reduce_window")
def pooling(rng):
    window, strides = (1, *ints(rng, 1, 3, 2), 1), (1, *ints(rng, 1, 2, 2), 1)

    def fn(x, odd):
        pool = lax.reduce_window
        return (
            pool(x, 0.0, lax.add, window, strides, "SAME"),
            pool(odd, -np.inf, lax.max, window, strides, "SAME"),
            pool(jnp.pad(x - 9, [(0, 0), (1, 1), (1, 1), (0, 0)]), -np.inf, lax.max, (1, 2, 2, 1)),
            pool(x, 0.0, lax.add, (1, *x.shape[1:3], 1)),
            pool(odd[:, None].mT, -np.inf, lax.max, (1, 1, 1, 2, 3), (1, 1, 1, 1, 2), "SAME"),
        )

    return fn, "float a b c 2", "odd a b c 2"


@case("reduce_window")
def general_windows(rng):
    padding = [(pick(rng, -1, 0, 2), pick(rng, 1, 2)) for _ in range(2)]
    settings = ints(rng, 1, 2, 2), ints(rng, 1, 3, 2), padding, *np.split(rng.integers(1, 3, 4), 2)
    settings = (*settings[:3], *(part.tolist() for part in settings[3:]))

    def fn(odd, i):
        low = lax.reduce_window(odd, np.inf, lax.min, *settings)
        return low, lax.reduce_window(i, 0, lax.add, *settings)

    return fn, "odd a b", "index a b"


@case("reduce_window dynamic_reduce_window")
def running_totals(rng):
    axis, reverse = pick(rng, 0, 1), pick(rng, False, True)

    def fn(x, i):
        kinds = (lax.cumsum, lax.cummax, lax.cumprod, lax.cumlogsumexp)
        return [f(x, axis, reverse) for f in kinds], lax.cumsum(i, axis, not reverse)

    return fn, "float a b", "int32 a b"


@case("sort compare")
def sorting(rng):
    axis = pick(rng, 0, 1)

    def fn(x, i, flags):
        by_two = lax.sort((flags, i, x), axis, num_keys=2)
        places = jnp.searchsorted(jnp.sort(x[0, :3]), x[1])
        return jnp.argsort(x, axis), jnp.argsort(i, axis, descending=True), by_two, places

    return fn, "odd a b", "index a b", "bool a b"


@case("chlo.top_k dynamic_top_k")
def top_k(rng):
    k = pick(rng, 1, 2, 3)

    def fn(x, i):
        return lax.top_k(x, k), lax.top_k(i, i.shape[1] - 1), lax.top_k(x, k, axis=0)

    return fn, "odd a b", "index a b"


@case("ApproxTopK dynamic_approx_top_k")
def approximate_top_k(rng):
    return lambda x: (lax.approx_max_k(x, 2), lax.approx_min_k(x, x.shape[0], 0)), "float a b"


@case("case")
def branches(rng):
    def fn(x, i):
        options = [jnp.sin, lambda y: y * x.shape[0], lambda y: x[::-1]]
        chosen = [lax.switch(i[n] // 3, options, x) for n in range(3)]
        return chosen, lax.cond(x[0, 0] > 0, lambda: (x, 1), lambda: (-x, 2))

    return fn, "float a b", "index 3"


@case("while optimization_barrier")
def loops(rng):
    reverse = rng.random() < 0.5

    def fn(x, i):
        def step(total, row):
            inner = lax.scan(lambda c, v: (c + v, c), 0.0, row)[1]
            return total + row, (total * x[0], inner)

        def overwrite(n, rows):  # Rows repeat and stick out, and there may be no pass at all.
            return lax.dynamic_update_slice(rows, x[:1, 1:] + n, (n * n % 11, n))

        def read_back(n, rows):
            return lax.dynamic_update_slice(rows, rows[n][None] * 2, (n + 1, 0))

        counted = [lax.fori_loop(0, n, f, x) for f in (overwrite, read_back) for n in (i, -i)]
        return lax.scan(step, x[0], lax.optimization_barrier(x), reverse=reverse), counted

    return fn, "float a b", "index"
