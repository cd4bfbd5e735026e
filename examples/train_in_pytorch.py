"""Fine-tune the digits model in PyTorch on mirrored images, and put the weights back."""

import runpy
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import mgekit

DIGITS = Path(__file__).parent / "digits"
images = torch.from_numpy(np.load(DIGITS / "images.npy")).flip(-1)
labels = torch.from_numpy(np.load(DIGITS / "labels.npy")).long()

mgekit.convert(DIGITS / "digits.mge", "digits_torch.py", shapes={"data": ["N", 1, 8, 8]})
model = runpy.run_path("digits_torch.py")["load"]()  # or: from digits_torch import load
before = (model(images).argmax(1) == labels).float().mean()

torch.manual_seed(0)
optimizer = torch.optim.SGD(model.train().parameters(), lr=0.02)
for _ in range(100):
    optimizer.zero_grad()
    noisy = images + 0.2 * torch.randn_like(images)
    torch.nn.functional.cross_entropy(model(noisy), labels).backward()
    optimizer.step()
scores = model.eval()(images).detach().numpy()

save_file(model.state_dict(), "tuned.safetensors")
print(mgekit.convert(DIGITS / "digits.mge", "tuned.mge", weights="tuned.safetensors"))
(mge_scores,) = mgekit.Session(mgekit.load("tuned.mge")).run({"data": images.numpy()})
after = (mge_scores.argmax(1) == labels.numpy()).mean()
print(f"on mirrored digits: {before:.0%} right before, {after:.0%} after")
print(f"the .mge is within {np.abs(mge_scores - scores).max():.1g} of PyTorch")
