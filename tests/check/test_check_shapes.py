"""Masks, positions and padding: differences that need another mask or another shape to show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, slow
from jax import lax
from verdicts import TOKENS, WIDTH, agree, assert_shows, attend, attentions, differ, pair, warn

import bridge

SEQUENCE, ONES = normal(0, 2, 4, WIDTH), jnp.ones((2, 4), bool)


def windowed(window, xp=jnp):
    def forward(w, x):
        behind = xp.arange(x.shape[1])[:, None] - xp.arange(x.shape[1])
        return attend(w, x, (behind >= 0) if window is None else (behind >= 0) & (behind < window))

    return forward


@pytest.mark.parametrize(
    ("other", "dtype"), [(9, "float32"), slow(None, "float32"), slow(9, "bfloat16")]
)
def test_a_window_warns_while_short_and_is_refused_when_long(other, dtype):
    models = attentions(windowed(8), windowed(other), dtype)
    report = warn(r"size 9, .*\(2, 9, 8\).*mask", *models, SEQUENCE.astype(dtype))
    assert_shows(report.witness, *models)
    differ("mask", *models, normal(0, 2, 16, WIDTH).astype(dtype))


@pytest.mark.parametrize(
    ("window", "other", "xp"), [(4096, None, jnp), (65536, 65537, jnp), (1000, None, np)]
)
def test_a_window_of_real_size(window, other, xp):
    with pytest.warns(bridge.BridgeWarning, match=f"size {window + 1}, .*mask"):
        bridge.port(*attentions(windowed(window, xp), windowed(other, xp)), SEQUENCE)


def test_equal_windows_spelt_differently():
    def banded(w, x):
        ones = jnp.ones((x.shape[1],) * 2, bool)
        return attend(w, x, jnp.tril(ones) & jnp.triu(ones, -4095))

    report = agree(*attentions(windowed(4096), banded), SEQUENCE)
    assert max(shapes[0][1] for shapes in report.scope.shapes) > 4096
    assert "identical" in str(report) and "8219" in report.to_html()


def test_a_branch_on_the_length():
    def switching(w, x):
        return windowed(64 if x.shape[1] > 300 else None)(w, x)

    with pytest.warns(bridge.BridgeWarning, match="size 301, .*mask"):
        bridge.port(*attentions(switching, windowed(None)), SEQUENCE)


def convolving(padding):
    def forward(w, x):
        layout = ("NHWC", "HWIO", "NHWC")
        return jnp.tanh(
            lax.conv_general_dilated(x, w["kernel"], (2, 2), padding, dimension_numbers=layout)
        )

    return forward


def test_same_against_a_padding_of_one():
    models = pair(convolving("SAME"), convolving([(1, 1)] * 2), kernel=(3, 3, 4, 4))
    with pytest.warns(bridge.BridgeWarning, match="size 2, .*padding") as caught:
        report = bridge.port(*models, normal(0, 2, 7, 7, 4)).report
    assert len(caught) == 1
    assert_shows(report.witness, *models)
    differ("padding", *models, normal(0, 2, 8, 8, 4))


def test_a_table_of_positions_that_ends():
    def waves(positions, xp):
        return xp.sin(positions[:, None] / 50.0 ** (xp.arange(WIDTH) / WIDTH))

    def computed(w, x):
        return attend(w, x + waves(jnp.arange(x.shape[1]), jnp))

    def stored(w, x):
        table = jnp.asarray(waves(np.arange(2048), np), "float32")
        return attend(w, x + table[jnp.arange(x.shape[1])])

    def sliced(w, x):
        return attend(w, x + waves(np.arange(2048), np)[: x.shape[1]].astype("float32"))

    agree(*attentions(computed, sliced), SEQUENCE)
    with pytest.warns(bridge.BridgeWarning, match="size 2049, .*positions"):
        bridge.port(*attentions(computed, stored), SEQUENCE)


def test_a_batch_that_is_mixed():
    def centring(axes):
        return lambda w, x: (x - x.mean(axes, keepdims=True)) @ w["a"]

    warn("size 2, .*axis", *pair(centring(1), centring((0, 1)), a=(WIDTH, WIDTH)), SEQUENCE[:1])


def on_keys(w, x, mask, fill=-1e9):
    return attend(w, x, mask[:, None] > 0, fill=fill)


@pytest.mark.parametrize("dtype", ["bool", slow("int32"), slow("float32")])
def test_a_padding_mask_that_is_ignored(dtype):
    ones = ONES.astype(dtype)
    differ("mask", *attentions(on_keys, lambda w, x, mask: attend(w, x)), SEQUENCE, ones)

    def by_adding(w, x, mask):
        logits = (x @ w["q"] / WIDTH**0.5) @ (x @ w["k"]).mT + (1.0 - mask[:, None]) * -1e9
        return x + jax.nn.softmax(logits) @ (x @ w["v"]) @ w["o"]

    agree(*attentions(on_keys, by_adding), SEQUENCE, ones)


def test_lengths_and_padding_tokens_are_masks_too():
    def by_length(slack):
        return lambda w, x, n: on_keys(w, x, jnp.arange(x.shape[1]) < n[:, None] + slack)

    differ("mask", *attentions(by_length(0), by_length(1)), SEQUENCE, jnp.array([4, 4]))

    def by_token(masks):
        return lambda w, t: on_keys(w, w["table"][t], t != 0) if masks else attend(w, w["table"][t])

    differ("mask", *attentions(by_token(True), by_token(False), table=(300, WIDTH)), TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [ONES, ONES.at[0, 2:].set(False)], ids=["ones", "padded"])
def test_a_mask_on_queries_too(mask):
    def on_both(w, x, mask):
        return attend(w, x, mask[:, None] & mask[:, :, None])

    warn("positions that a mask excludes", *attentions(on_both, on_keys), SEQUENCE, mask)
    pooled = [lambda w, x, mask, f=f: f(w, x, mask).mean(1) for f in (on_both, on_keys)]
    differ("mask", *attentions(*pooled), SEQUENCE, mask)
    kept = [
        lambda w, x, mask, f=f: (f(w, x, mask) * mask[..., None]).sum(1) for f in (on_both, on_keys)
    ]
    agree(*attentions(*kept), SEQUENCE, mask)


def test_a_difference_at_excluded_positions_does_not_excuse_another():
    def capped(w, x, mask):
        return jnp.minimum(attend(w, x, mask[:, None] & mask[:, :, None]), 40)

    differ("limit", *attentions(capped, on_keys), SEQUENCE, ONES)


def test_a_fill_value():
    def filling(fill):
        return lambda w, x, mask: on_keys(w, x, mask, fill=fill)

    lowest = jnp.finfo("float32").min
    warn(r"fill.*-1e\+04.*-1e\+09", *attentions(filling(-1e4), filling(-1e9)), SEQUENCE, ONES)
    warn(r"fill.*-inf.*-3.4e\+38", *attentions(filling(-jnp.inf), filling(lowest)), SEQUENCE, ONES)
    agree(*attentions(filling(0.7 * lowest), filling(lowest)), SEQUENCE, ONES)


def rotating(base=100.0, stretch=1.0, xp=jnp):
    def rotate(x):
        angles = xp.arange(x.shape[1])[:, None] / stretch / base ** (xp.arange(4) / 4)
        cos, sin = (f(angles).astype(x.dtype) for f in (xp.cos, xp.sin))
        a, b = x[..., :4], x[..., 4:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    return lambda w, x: attend(w, x, jnp.tri(x.shape[1], dtype=bool), rotate)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rotary_positions(dtype):
    x = SEQUENCE.astype(dtype)
    differ("positions", *attentions(rotating(), rotating(stretch=2), dtype), x)
    differ("positions", *attentions(rotating(), rotating(base=500.0), dtype), x)
    agree(*attentions(rotating(), rotating(xp=np), dtype), x)


def test_packed_segments_are_not_a_mask():
    def within(segment_of):
        return lambda w, x, ids: attend(
            w, x, segment_of(ids)[:, None] == segment_of(ids)[..., None]
        )

    models = attentions(within(lambda ids: ids), within(lambda ids: ids > 0))
    differ("mask", *models, SEQUENCE, ONES.astype("int32"))


def test_a_batch_that_is_squeezed_or_written_in():
    def ending(last):
        return lambda w, x: last(x.mean(1) @ w["a"])

    kept = ending(lambda y: y[:, 0])
    warn(r"size 1, .*\(1,\) .* \(\)", *pair(kept, ending(jnp.squeeze), a=(WIDTH, 1)), SEQUENCE)
    report = agree(*pair(kept, ending(lambda y: y.reshape(2)), a=(WIDTH, 1)), SEQUENCE)
    assert "only the source takes" in report.scope.not_reached[0]


def test_a_size_at_which_one_model_has_nothing_left():
    def pooling(padding):
        def forward(w, x):
            pooled = lax.reduce_window(x @ w["a"], -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), padding)
            return pooled.sum(1)

        return forward

    models = pair(pooling("SAME"), pooling([(0, 0), (0, 1), (0, 0)]), a=(WIDTH, WIDTH))
    warn("size 1, .*padding", *models, SEQUENCE)


def test_a_padding_mask_does_not_hide_a_window_s_edge():
    def within(window):
        def forward(w, x, mask):
            near = jnp.abs(jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])) < window
            return attend(w, x, near & mask[:, None])

        return forward

    with pytest.warns(bridge.BridgeWarning, match="size 4097, .*mask"):
        bridge.port(*attentions(within(4096), within(4097)), SEQUENCE[:1], ONES[:1])


def test_a_mask_that_is_shared_over_the_batch():
    models = attentions(on_keys, lambda w, x, mask: on_keys(w, x, mask[:1]))
    warn("another shape.*mask", *models, SEQUENCE[:1], ONES[:1])


def test_a_mask_that_is_built_for_the_longest_sequence():
    def built(window):
        def forward(w, x):
            ones = jnp.ones((2**17,) * 2, bool)
            whole = jnp.triu(jnp.tril(ones), -window)[None]
            x = attend(w, x, whole[:, : x.shape[1], : x.shape[1]])
            return attend({name: w[name.upper()] for name in "qkvo"}, x)

        return forward

    second = dict.fromkeys("QKVO", (WIDTH, WIDTH))
    with pytest.warns(bridge.BridgeWarning, match="size 4098, .*mask"):
        bridge.port(*attentions(built(4096), built(2**17), **second), SEQUENCE)
    report = differ("mask", *attentions(built(2), built(2**17), **second), SEQUENCE)
    assert report.first_divergence.target_path in ("new_q", "new_k")


def test_a_softmax_that_fails_only_in_a_row_that_is_masked_whole():
    def shifted(sign):
        def forward(w, x, mask):
            logits = jnp.where(mask, (x @ w["a"]).sum(-1), -1e9)
            weights = jnp.exp(logits + sign * logits.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True)

        return forward

    warn("mask excludes.*nan", *pair(shifted(-1), shifted(1), a=(WIDTH, WIDTH)), SEQUENCE, ONES)
