"""A small network for handwritten digits, written for MegEngine. `train.py` made net.pkl."""

import megengine.functional as F
import megengine.module as M


class Net(M.Module):
    def __init__(self):
        super().__init__(name="net")
        self.conv1 = M.Conv2d(1, 16, 3, padding=1)
        self.conv2 = M.Conv2d(16, 32, 3, padding=1)
        self.classify = M.Linear(32 * 2 * 2, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.classify(x.reshape(-1, 32 * 2 * 2))
