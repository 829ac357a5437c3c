"""facenet-pytorch's MTCNN, with weight files that are verified before they are loaded."""

import hashlib
import io
from importlib.resources import files

import torch
from facenet_pytorch import MTCNN, ONet, PNet, RNet

from faceshards.errors import UserError

WEIGHT_SHA256 = {
    "pnet": "a2a71925e0b9996a42f63e47efc1ca19043e69558b5c523b978d611dfae49c8f",
    "rnet": "bbb937de72efc9ef83b186c49f5f558467a1d7e3453a8ece0d71a886633f6a86",
    "onet": "165bfbe42940416ccfb977545cf0e976d5bf321f67083ae2aaaa5c764280118d",
}
"""The files of facenet-pytorch 2.5.3. They predate torch's zip format, which `weights_only=True` requires."""


class VerifiedMtcnn(MTCNN):
    """Supports `detect`, with the library's default thresholds."""

    def __init__(self, min_face_size: int = 20, device: torch.device | str = "cpu") -> None:
        torch.nn.Module.__init__(self)  # MTCNN.__init__ calls torch.load, which rejects its files from torch 2.16 on
        self.min_face_size, self.device = min_face_size, device
        self.thresholds, self.factor, self.select_largest = [0.6, 0.7, 0.7], 0.709, True
        self.pnet, self.rnet, self.onet = PNet(pretrained=False), RNet(pretrained=False), ONet(pretrained=False)
        for name, network in self.named_children():
            network.load_state_dict(load_verified_weights(name))
        self.to(device).eval()


def load_verified_weights(network_name: str) -> dict[str, torch.Tensor]:
    """Return the state dict of `network_name`. Only bytes with the pinned SHA-256 are unpickled."""
    path = files("facenet_pytorch") / "data" / f"{network_name}.pt"
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != WEIGHT_SHA256[network_name]:
        raise UserError(f"{path} has an unexpected SHA-256; reinstall facenet-pytorch==2.5.3")
    return torch.load(io.BytesIO(content), weights_only=False)
