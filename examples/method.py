"""Centred clipping (Karimireddy, He and Jaggi, 2021, "Learning from History for Byzantine Robust
Optimization"). With v the last round's result:

    v <- v + mean_k (delta_k - v) min(1, radius / |delta_k - v|)
"""

import torch

import fedloom


class CentredClipping(fedloom.FedAvg):
    def aggregate(self, state, updates):
        v = state.get("v", 0)
        offsets = torch.stack([update.delta for update in updates]) - v
        lengths = offsets.norm(dim=1, keepdim=True)
        radius = lengths.median()  # The paper leaves it to be tuned.
        v = v + (offsets * (radius / lengths).clamp(max=1)).mean(0)
        return v, {"v": v}
