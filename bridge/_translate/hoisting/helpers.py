"""Small classes and functions that a written package gets where NNX has no stock form."""

_CHANNELS_FIRST = '''\
class ChannelsFirst{0}(nnx.{0}):
    """For inputs whose channels come right after the batch."""

    def __call__(self, inputs):
        return jnp.moveaxis(super().__call__(jnp.moveaxis(inputs, 1, -1)), -1, 1)
'''
HELPERS = {
    **{f"ChannelsFirst{name}": _CHANNELS_FIRST.format(name) for name in ("Conv", "ConvTranspose")},
    "State": '''\
class State(nnx.Variable):
    """State that a call updates, and that no optimizer trains."""
''',
    "remat_method": '''\
def remat_method(method, **options):
    """`method`, with its activations recomputed in the backward pass."""

    @functools.wraps(method)
    def call(self, *args, **kwargs):
        return nnx.remat(lambda module: method(module, *args, **kwargs), **options)(self)

    return call
''',
    "remat_class": '''\
@functools.cache
def remat_class(cls, **options):
    """A subclass whose activations are recomputed in the backward pass."""
    return type(cls.__name__, (cls,), {"__call__": remat_method(cls.__call__, **options)})
''',
    "remat_layer": '''\
def remat_layer(layer, **options):
    """A function that calls `layer`, and recomputes its activations in the backward pass."""
    return partial(remat_method(type(layer).__call__, **options), layer)
''',
    "without_weights": '''\
def without_weights(layer):
    """`layer`, to be run only by way of `with_weights`."""
    for name, value in list(vars(layer).items()):
        if isinstance(value, nnx.Param):
            setattr(layer, name, nnx.data(None))
    return layer
''',
    "with_weights": '''\
def with_weights(layer, **weights):
    """A copy of `layer` that has these weights."""
    layer = nnx.clone(layer)
    for name, value in weights.items():
        setattr(layer, name, nnx.Param(value))
    return layer
''',
    "renamed": '''\
def renamed(options, **names):
    """Options by their `names` in NNX. One that is `None` keeps its default."""
    if not options.pop("data_format", "C").endswith(("C", "channels_last")):
        raise ValueError("NNX layers take channels last.")
    options.pop("name", None)
    return {names.get(key, key): value for key, value in options.items() if value is not None}
''',
    "clear_cache": '''\
def clear_cache(model: nnx.Module):
    """Drop every decoding cache, so that the next call that decodes makes a new one."""
    for module in [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]:
        for name, value in list(vars(module).items()):
            if isinstance(value, nnx.Cache):
                setattr(module, name, nnx.data(None))
''',
    "CachedAttention": '''\
class CachedAttention(nnx.MultiHeadAttention):
    """The first call that decodes makes the cache, as long as its input, and does not use it."""

    def __call__(self, inputs_q, *args, decode=None, **kwargs):
        if (self.decode if decode is None else decode) and self.cached_key is None:
            self.init_cache(inputs_q.shape, self.dtype or inputs_q.dtype)
            decode = False
        return super().__call__(inputs_q, *args, decode=decode, **kwargs)
''',
    "GRUCell": '''\
class GRUCell(nnx.GRUCell):
    """With a bias on the candidate's recurrent term, which the stock cell lacks."""

    def __init__(self, in_features: int, hidden_features: int, *, rngs: nnx.Rngs, **options):
        super().__init__(in_features, hidden_features, rngs=rngs, **options)
        bias_init = options.get("bias_init", nnx.initializers.zeros)
        self.bias_n = nnx.Param(bias_init(rngs.params(), (hidden_features,), self.param_dtype))

    def __call__(self, carry, inputs):
        x_r, x_z, x_n = jnp.split(self.dense_i(inputs), 3, axis=-1)
        h_r, h_z, h_n = jnp.split(self.dense_h(carry), 3, axis=-1)
        r, z = self.gate_fn(x_r + h_r), self.gate_fn(x_z + h_z)
        n = self.activation_fn(x_n + r * (h_n + self.bias_n[...].astype(h_n.dtype)))
        carry = (1.0 - z) * n + z * carry
        return carry, carry
''',
    "with_logical_constraint": '''\
def with_logical_constraint(x, names):
    """Shard `x` by `nnx.logical_axis_rules`, if there are rules and a mesh."""
    rules = spmd.get_logical_axis_rules()
    if not rules or jax.sharding.get_abstract_mesh().empty:
        return x
    axes = [next((axis for name, axis in rules if name == wanted), None) for wanted in names]
    return jax.lax.with_sharding_constraint(x, jax.sharding.PartitionSpec(*axes))
''',
    "default_kernel_init": """\
# A normal of deviation 1 / sqrt(fan in), cut off at two deviations and not widened to make up.
default_kernel_init = nnx.initializers.variance_scaling(0.87962566**2, "fan_in", "truncated_normal")
""",
    "shifted": '''\
def shifted(init, offset):
    """An initializer that adds `offset` to what `init` draws."""
    return lambda key, shape, dtype=jnp.float32: init(key, shape, dtype) + offset
''',
    "per_gate": '''\
def per_gate(init, count: int | None = None, width: int | None = None):
    """Draws the gates' kernels one by one. They are square, unless `count` or `width` is given."""

    def draw(key, shape, dtype=jnp.float32):
        keys = jax.random.split(key, count or shape[1] // (width or shape[0]))
        part = (shape[0], shape[1] // len(keys))
        return jnp.concatenate([init(k, part, dtype) for k in keys], -1)

    return draw
''',
    "per_axis": '''\
def per_axis(size, count: int):
    """One size for each of `count` axes."""
    return (size,) * count if isinstance(size, int) else tuple(size)
''',
    "padding_for": '''\
def padding_for(padding, kernel_size, dilation):
    """The padding may be a function of the dilated kernel's size, or one for each axis."""
    rules = [padding] * len(kernel_size) if callable(padding) else padding
    if isinstance(rules, str) or not callable(rules[0]):
        return padding
    rates = per_axis(dilation, len(kernel_size))
    return [rule((size - 1) * rate + 1) for rule, size, rate in zip(rules, kernel_size, rates)]
''',
    "in_format": '''\
def in_format(layer, data_format: str, channel_axis: int):
    """`layer`, unless the format has its channels on another axis than the layer does."""
    if (-1 if data_format.endswith(("C", "channels_last")) else 1) != channel_axis:
        raise ValueError(f"This layer has its channels on axis {channel_axis}, not {data_format}.")
    return layer
''',
    "flatten": '''\
def flatten(x, preserve_dims: int = 1):
    """Merge all axes but the first `preserve_dims`."""
    return x.reshape(*x.shape[:preserve_dims], -1) if x.ndim > preserve_dims else x
''',
    "apply_batch_norm": '''\
def apply_batch_norm(layer: nnx.BatchNorm, x, is_training: bool, test_local_stats: bool):
    """With `test_local_stats`, evaluation uses the batch's statistics and records nothing."""
    if test_local_stats and not is_training:
        layer = nnx.clone(layer)
    return layer(x, use_running_average=not (is_training or test_local_stats))
''',
    "key_sequence": '''\
def key_sequence(key):
    """Endless random keys, from a key or a seed."""
    rngs = nnx.Rngs(key)
    return iter(rngs.default, None)
''',
    "ExponentialMovingAverage": '''\
class ExponentialMovingAverage(nnx.Module):
    """A running average of the values that it is called with."""

    def __init__(self, decay, zero_debias=True, warmup_length=0, *, shape: tuple[int, ...]):
        self.decay, self.zero_debias, self.warmup_length = decay, zero_debias, warmup_length
        self.counter = State(jnp.array(-warmup_length, jnp.int32))
        self.hidden = State(jnp.zeros(shape))
        self.average = State(jnp.zeros(shape))

    def __call__(self, value, update_stats: bool = True):
        counter = self.counter[...] + 1
        decay = jnp.asarray(self.decay, value.dtype)
        if self.warmup_length > 0:
            decay = jnp.where(counter <= 0, 0.0, decay)
        hidden = self.hidden[...] * decay + value * (1 - decay)
        average = hidden / (1 - decay**counter) if self.zero_debias else hidden
        if update_stats:
            self.counter[...], self.hidden[...], self.average[...] = counter, hidden, average
        return average
''',
    "dynamic_unroll": '''\
def dynamic_unroll(
    core, input_sequence, initial_state, time_major=True, reverse=False, return_all_states=False,
    unroll=1
):
    """Run `core(inputs, state)` along a sequence. Returns its outputs and the state."""
    axis = 0 if time_major else 1
    shared = nnx.StateAxes({nnx.Param: None, ...: nnx.Carry})

    @nnx.scan(in_axes=(shared, nnx.Carry, axis), out_axes=(nnx.Carry, axis),
              reverse=reverse, unroll=unroll)
    def step(core, state, inputs):
        outputs, state = core(inputs, state)
        return state, (outputs, state if return_all_states else None)

    state, (outputs, states) = step(core, initial_state, input_sequence)
    return outputs, states if return_all_states else state
''',
}
