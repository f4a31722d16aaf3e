"""Masks for secure aggregation (Bonawitz et al., 2017, "Practical Secure Aggregation for
Privacy-Preserving Machine Learning"). Client u uploads, modulo 2^64,

    y_u = x_u + PRG(b_u) + sum_{v > u} PRG(s_uv) - sum_{v < u} PRG(s_uv)

Two clients agree on s_uv by Diffie-Hellman, so the pairwise masks cancel in the sum. If u dies, its
peers' shares rebuild its key, and with that the masks that no longer cancel. The self mask b_u
keeps y_u secret even then, should it still arrive: nobody reveals shares of both for one client.
"""

from collections.abc import Collection, Mapping

import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from ..settings import MIN_MASKED_CLIENTS

BLOCK = 1 << 18  # values masked at a time
SEED_BYTES = 16  # of every secret, and of a share of one
SEALED_BYTES = 2 * SEED_BYTES + 16  # two shares and their tag


def threshold(clients: int) -> int:
    """More than half, so that no two disjoint groups can each rebuild a secret."""
    return clients // 2 + 1


def fewest_survivors(clients: int) -> int:
    return max(threshold(clients), MIN_MASKED_CLIENTS)


def public_key(seed: bytes) -> bytes:
    return _private_key(seed).public_key().public_bytes_raw()


def agree(seed: bytes, theirs: bytes, purpose: str = "mask") -> bytes:
    """A key that only the two owners can compute. Raises ValueError for a bad public key."""
    return _derive(_private_key(seed).exchange(X25519PublicKey.from_public_bytes(theirs)), purpose)


def split(secret: bytes, holders: Collection[int]) -> dict[int, bytes]:
    shares = Shamir.split(threshold(len(holders)), len(holders), secret, ssss=False)
    return {holder: share for holder, (_, share) in zip(sorted(holders), shares, strict=True)}


def combine(shares: Mapping[int, bytes], holders: Collection[int]) -> bytes:
    place = {holder: index for index, holder in enumerate(sorted(holders), 1)}
    enough = sorted(shares.items())[: threshold(len(holders))]
    return Shamir.combine([(place[holder], share) for holder, share in enough], ssss=False)


def seal(seed: bytes, theirs: bytes, sender: int, shares: bytes) -> bytes:
    # Each key seals one message in one direction, so the nonce may be fixed.
    return AESGCM(agree(seed, theirs, f"from {sender}")).encrypt(bytes(12), shares, None)


def unseal(seed: bytes, theirs: bytes, sender: int, sealed: bytes) -> bytes:
    return AESGCM(agree(seed, theirs, f"from {sender}")).decrypt(bytes(12), sealed, None)


def add_mask(vector: Tensor, key: bytes, sign: int) -> None:
    """Add or subtract AES's key stream, in place. int64 wraps around, which is the modulus."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    size = min(BLOCK, len(vector))
    zeros, buffer = memoryview(bytes(8 * size)), bytearray(8 * size + 16)
    mask = torch.frombuffer(buffer, dtype=torch.int64)
    for part in torch.split(vector, size):
        stream.update_into(zeros[: 8 * len(part)], buffer)
        part.add_(mask[: len(part)], alpha=sign)


def add_pairwise_masks(vector: Tensor, own: int, seed: bytes, peers: Mapping[int, bytes]) -> None:
    for peer, theirs in peers.items():
        if peer != own:
            add_mask(vector, agree(seed, theirs), 1 if peer > own else -1)


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(seed, "private key"))


def _derive(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, None, f"fedloom {purpose}".encode()).derive(secret)
