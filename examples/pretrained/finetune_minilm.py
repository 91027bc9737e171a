"""Score sentences with all-MiniLM-L6-v2 in Equinox, then fine-tune only its last layer."""

import jax
import minilm
import optax

import bridge

model = minilm.pretrained()
batch = minilm.tokenise(
    ["A cat sleeps on the sofa.", "A kitten naps on a couch.", "Interest rates rose again."]
)
embed = jax.jit(lambda model: model(*batch))
cat, kitten, rates = embed(model)
print(f"related {cat @ kitten:.2f}, unrelated {cat @ rates:.2f}")
assert cat @ kitten > cat @ rates + 0.4


def loss(model):
    cat, kitten, rates = model(*batch)
    return 1 - cat @ kitten + (cat @ rates) ** 2


@jax.jit
def step(model, opt_state):
    value, grads = bridge.value_and_grad(loss, where=LAST)(model)
    updates, opt_state = optimizer.update(grads, opt_state)
    params = optax.apply_updates(bridge.get_arrays(model, where=LAST), updates)
    return bridge.set_arrays(model, params), opt_state, value


LAST, optimizer = "layers.5.**", optax.adam(1e-4)
tuned, opt_state, losses = model, optimizer.init(bridge.get_arrays(model, where=LAST)), []
for _ in range(10):
    tuned, opt_state, value = step(tuned, opt_state)
    losses.append(value)
changed = [path for path in model if (model[path].value != tuned[path].value).any()]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; {len(changed)} of {len(model)} arrays changed")
assert losses[-1] < losses[0] / 2 and all(path.startswith("layers.5.") for path in changed)
