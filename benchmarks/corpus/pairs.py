"""The pairs. Each verdict is model-labelled, from reading both packages' sources."""

from typing import NamedTuple

from inputs import (
    MASKED_TEXT,
    QUERIES_AND_MEMORY,
    SEGMENTED_TEXT,
    SERIES,
    SPEECH,
    TEXT,
    TWO_TEXTS,
    VIDEO,
    WIDTH,
    Real,
    image,
)

TWIN = "twin"  # The same function.
DEGREE = "degree"  # The same but for an epsilon, a GELU's form, a mask's fill, or at other shapes.
DIFFERENT = "different"  # No weights make them equal, so both directions must be refused.

ROUNDING = 2e-4  # How far apart equal models' outputs may be, as a share of their spread.


class Pair(NamedTuple):
    """`model` is the name of a builder in both packages' modules."""

    verdict: str
    model: str
    first: str
    second: str
    inputs: tuple
    reason: str
    tolerance: float = ROUNDING
    variant: str = ""

    @property
    def name(self):
        return "/".join(filter(None, [self.model, self.first, self.second, self.variant]))


HF, HUB, ZOO, HAIKU = "transformers", "keras-hub", "eqx-zoo", "dm-haiku"
_FILL = "the masks' fills differ"

# fmt: off
PAIRS = [
    Pair(TWIN, "bert", HF, ZOO, SEGMENTED_TEXT,
         "both mask with the lowest float, one by adding it and one by selecting it"),
    Pair(TWIN, "roberta", HF, ZOO, MASKED_TEXT,
         "both count positions over the tokens that are not padding"),
    Pair(TWIN, "albert", HF, HUB, TEXT,
         "one layer is used twice; both have the tanh GELU, and nothing is masked"),
    Pair(TWIN, "distilbert", HF, HUB, TEXT,
         "both have the exact GELU and an epsilon of 1e-12, and nothing is masked"),
    Pair(TWIN, "llama", HF, ZOO, TEXT,
         "grouped queries; rotary angles from a table against computed ones; the same fill"),
    Pair(TWIN, "vit", HF, HUB, image(8),
         "flat projections against one axis for the heads; channels first against last"),
    Pair(TWIN, "vit", HF, "equimo", image(8),
         "QKV apart against fused; both classify the class token"),
    Pair(TWIN, "vit", "equimo", "kimm", image(32),
         "both fuse QKV, and have the exact GELU and an epsilon of 1e-6"),
    Pair(TWIN, "dinov2", HF, "equimo", image(8),
         "a ViT with layer scales; positions are not interpolated at this size"),
    Pair(TWIN, "dinov2_swiglu", HF, HUB, image(8),
         "both fuse the gate; KerasHub holds a second table of positions that no call reads"),
    Pair(TWIN, "clip_vision", HF, HUB, image(8),
         "one normalises the class token, and the other every token before that one is picked"),
    Pair(TWIN, "convnext", "equimo", "kimm", image(32),
         "1x1 convolutions against dense layers; the exact GELU and an epsilon of 1e-6"),
    Pair(TWIN, "convnext", "keras", "equimo", image(32),
         "SAME padding of a 7x7 kernel at stride 1 is 3 on each side"),
    Pair(TWIN, "resnet", HF, "jax-resnet", image(40),
         "both pad evenly; a pool over the whole map against a mean"),
    Pair(TWIN, "resnet10", "jaxonmodels", "jax-resnet", image(40),
         "both pad evenly; one keeps its statistics in a BatchNorm of its own"),
    Pair(TWIN, "resnet18", "flaxmodels", HF, image(40),
         "both pad evenly, and a 1x1 shortcut needs no padding"),
    Pair(TWIN, "bottleneck_resnet", HUB, HF, image(16),
         "one pads its max pool with 0 and one with -inf, which is the same after a ReLU"),
    Pair(TWIN, "resnet_d", HUB, "jax-resnet", image(16),
         "a deep stem and pooled shortcuts; at odd sizes jax-resnet does not run"),
    Pair(TWIN, "regnet", HF, "kimm", image(32),
         "grouped convolutions; both size the squeeze by a quarter of the block's input"),
    Pair(TWIN, "vgg16", "flaxmodels", "keras", image(32),
         "the same 13 convolutions and 5 pools, without the head"),
    Pair(TWIN, "vae_encoder", "diffusers", HUB, image(8),
         "both pad only the far sides when they halve; attention by dense layers or convolutions"),
    Pair(TWIN, "vae_decoder", "diffusers", HUB, image(3, channels=4),
         "nearest resizing against repetition; attention's scale is split on one side"),
    Pair(TWIN, "stacked_lstm", HAIKU, "keras", SERIES,
         "another gate order; Haiku adds 1 to the forget gate, which the bias absorbs"),
    Pair(TWIN, "bidirectional_lstm", "flax", "keras", SERIES,
         "a matrix for each gate against fused ones"),
    Pair(TWIN, "conv_lstm", HAIKU, "keras", VIDEO,
         "Haiku has two biases and adds 1 to the forget gate; one bias holds their sum"),
    Pair(TWIN, "gru", "flax", "keras", SERIES,
         "both reset after the product; Keras has two biases for the gates that Flax gives one"),
    Pair(TWIN, "early_reset_gru", HAIKU, "keras", SERIES,
         "both reset before the product; one's update gate is 1 minus the other's, so its "
         "weights change sign"),
    Pair(TWIN, "cross_attention", "equinox", "keras", QUERIES_AND_MEMORY,
         "flat projections against one axis for the heads, with biases on all four"),
    Pair(TWIN, "grouped_attention", "flax", "keras", QUERIES_AND_MEMORY,
         "in both, neighbouring query heads share a key head"),
    Pair(TWIN, "mlp", HAIKU, "equinox", (Real((WIDTH,)),),
         "square layers, stored transposed"),

    Pair(DEGREE, "pooled_bert", HF, HUB, SEGMENTED_TEXT,
         f"the exact GELU against the tanh form; {_FILL}", tolerance=5e-3),
    Pair(DEGREE, "gpt2", HF, HUB, MASKED_TEXT, f"{_FILL}; QKV fused against apart"),
    Pair(DEGREE, "opt", HF, HUB, TEXT,
         f"{_FILL}; Transformers' table of positions starts with two rows that are not read"),
    Pair(DEGREE, "bloom", HF, HUB, TEXT,
         f"{_FILL}; their ALiBi biases differ by a constant, which the softmax removes"),
    Pair(DEGREE, "gpt_neox", "penzai", HUB, TEXT,
         f"Penzai's last norm always has an epsilon of 1e-6, against 1e-5; {_FILL}"),
    Pair(DEGREE, "llama", HF, HUB, MASKED_TEXT, _FILL),
    Pair(DEGREE, "llama", "penzai", ZOO, TEXT, f"{_FILL}; scanned against unrolled layers"),
    Pair(DEGREE, "mistral", HF, HUB, MASKED_TEXT,
         f"{_FILL}; a window of 2 in Transformers and one of 3 in KerasHub both hold 3 keys"),
    Pair(DEGREE, "gemma", HF, HUB, MASKED_TEXT,
         f"{_FILL}; KerasHub interleaves both queries and keys after it rotates them"),
    Pair(DEGREE, "gemma2", "penzai", HUB, TEXT,
         f"{_FILL}; soft caps and alternating windows; norms as w against 1 + w"),
    Pair(DEGREE, "qwen2", ZOO, HUB, TEXT, f"{_FILL}; biases on QKV, and a tied head"),
    Pair(DEGREE, "qwen3_moe", ZOO, HUB, TEXT,
         f"{_FILL}; tokens sorted by expert, against every expert on every token"),
    Pair(DEGREE, "bart", HF, HUB, TWO_TEXTS,
         f"{_FILL}; Transformers' tables of positions start with two rows that are not read"),
    Pair(DEGREE, "whisper", HF, HUB, SPEECH, f"{_FILL}; neither has a bias on its keys"),
    Pair(DEGREE, "clip_text", HF, HUB, TEXT,
         f"the last norm's epsilon is 1e-5 against 1e-6; {_FILL}"),
    Pair(DEGREE, "densenet", "keras", "kimm", image(32), "an epsilon of 1.001e-5 against 1e-5"),
    Pair(DEGREE, "mobilenet_v2", "keras", "kimm", image(33),
         "the paddings agree here, where every map's size is odd, but not at even sizes"),
    Pair(DEGREE, "resnet_v2", HAIKU, HUB, image(33),
         "SAME and even padding agree here, where every map's size is odd, but not at even sizes"),

    Pair(DIFFERENT, "llama", HF, ZOO, MASKED_TEXT,
         "only eqx-zoo skips masked tokens when it counts positions", variant="masked"),
    Pair(DIFFERENT, "opt", HF, HUB, MASKED_TEXT,
         "only Transformers skips masked tokens when it counts positions", variant="masked"),
    Pair(DIFFERENT, "roberta", HF, HUB, MASKED_TEXT,
         "only Transformers skips the padding token when it counts positions"),
    Pair(DIFFERENT, "mistral_window_3", HF, HUB, MASKED_TEXT,
         "a window of 3 holds 4 keys in Transformers and 3 in KerasHub"),
    Pair(DIFFERENT, "resnet", HAIKU, HF, image(40),
         "at stride 2 and an even size, SAME pads less on the near side than even padding does"),
    Pair(DIFFERENT, "densenet", HUB, "keras", image(32),
         "KerasHub's stem has SAME padding, and Keras's pads evenly"),
    Pair(DIFFERENT, "gru", HAIKU, "flax", SERIES,
         "Haiku resets the state before its product, and Flax after"),
]
# fmt: on
