"""Port microsoft/resnet-50 from PyTorch to an NNX model that has the channels last."""

import numpy as np
import torch
from flax import nnx
from resnet import ResNet
from transformers import ResNetForImageClassification

import bridge

old = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
target = nnx.eval_shape(lambda: ResNet(nnx.Rngs(0)))

torch.manual_seed(0)
small = torch.randn(1, 3, 64, 64)
ported = bridge.port(old, target, small, target_args=(small.permute(0, 2, 3, 1),), strict=True)
print(ported.report)

images = torch.randn(2, 3, 224, 224)
with torch.no_grad():
    expected = old(images).logits.numpy()
found = nnx.jit(lambda model, x: model(x))(
    ported.model.eval().unwrap(), images.permute(0, 2, 3, 1).numpy()
)
print(f"The logits are at most {np.abs(found - expected).max():.1e} apart.")
np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
