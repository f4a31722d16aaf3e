"""The cryptography of secure aggregation (Bonawitz et al., 2017, "Practical Secure Aggregation for
Privacy-Preserving Machine Learning"). Client u uploads, modulo 2^64,

    y_u = x_u + PRG(b_u) + sum_{v > u} PRG(s_uv) - sum_{v < u} PRG(s_uv)

Two clients agree on s_uv by Diffie-Hellman, so the pairwise masks cancel in the sum. If u drops
out, its peers' secret shares rebuild its key, and with it the masks that no longer cancel.
The self mask b_u keeps x_u secret even if y_u still arrives then, because no client reveals its
shares of both secrets for the same peer.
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

BLOCK_SIZE = 1 << 18  # The number of values that are masked at a time.
SEED_BYTES = 16  # The size of every secret, and of a share of one.
SEALED_BYTES = 2 * SEED_BYTES + 16  # The size of two encrypted shares and their AES-GCM tag.
NONCE = bytes(12)  # Each key encrypts one message in one direction, so the nonce may be fixed.


def threshold(num_clients: int) -> int:
    """Return how many secret shares are needed to rebuild a secret in secure aggregation.

    It is more than half of them, so that two disjoint groups cannot each rebuild a secret.
    """
    return num_clients // 2 + 1


def min_survivors(num_clients: int) -> int:
    """Return how many clients must remain for secure aggregation to recover their sum.

    The number depends on how many clients have sent keys.
    """
    return max(threshold(num_clients), MIN_MASKED_CLIENTS)


def public_key(seed: bytes) -> bytes:
    """Return the X25519 public key whose private key is derived from `seed`."""
    return _private_key(seed).public_key().public_bytes_raw()


def shared_key(seed: bytes, peer_key: bytes, purpose: str = "mask") -> bytes:
    """Return a key that only the owners of `seed` and of the public `peer_key` can compute.

    Raises ValueError if the public key is not valid.
    """
    secret = _private_key(seed).exchange(X25519PublicKey.from_public_bytes(peer_key))
    return _derive_key(secret, purpose)


def split_secret(secret: bytes, holders: Collection[int]) -> dict[int, bytes]:
    """Split a secret by Shamir's scheme, and return one share for each client in `holders`."""
    shares = Shamir.split(threshold(len(holders)), len(holders), secret, ssss=False)
    return {holder: share for holder, (_, share) in zip(sorted(holders), shares, strict=True)}


def combine_shares(shares: Mapping[int, bytes], holders: Collection[int]) -> bytes:
    """Rebuild a secret from enough of its shares. `holders` are all clients that received one."""
    index_of = {holder: index for index, holder in enumerate(sorted(holders), 1)}
    enough = sorted(shares.items())[: threshold(len(holders))]
    return Shamir.combine([(index_of[holder], share) for holder, share in enough], ssss=False)


def seal(seed: bytes, peer_key: bytes, sender: int, shares: bytes) -> bytes:
    """Encrypt secret shares for one peer, so that the server can relay but not read them."""
    return AESGCM(shared_key(seed, peer_key, f"from {sender}")).encrypt(NONCE, shares, None)


def unseal(seed: bytes, peer_key: bytes, sender: int, sealed: bytes) -> bytes:
    """Decrypt the secret shares from a peer. Raises InvalidTag if they have been altered."""
    return AESGCM(shared_key(seed, peer_key, f"from {sender}")).decrypt(NONCE, sealed, None)


def add_mask(vector: Tensor, key: bytes, sign: int) -> None:
    """Add a pseudo-random mask to an int64 vector in place, or subtract it if `sign` is -1.

    The mask is the AES key stream of `key`.

    int64 arithmetic wraps around, which gives the modulus of 2^64.
    """
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    size = min(BLOCK_SIZE, len(vector))
    zeros = memoryview(bytes(8 * size))
    buffer = bytearray(8 * size + 16)
    mask = torch.frombuffer(buffer, dtype=torch.int64)
    for block in torch.split(vector, size):
        stream.update_into(zeros[: 8 * len(block)], buffer)
        block.add_(mask[: len(block)], alpha=sign)


def add_pairwise_masks(
    vector: Tensor, shard: int, seed: bytes, peer_keys: Mapping[int, bytes]
) -> None:
    """Add to a vector, in place, the random mask that a client shares with each other client.

    `shard` is the client's number. These masks cancel in the sum over all clients.
    """
    for peer, peer_key in peer_keys.items():
        if peer != shard:
            add_mask(vector, shared_key(seed, peer_key), 1 if peer > shard else -1)


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive_key(seed, "private key"))


def _derive_key(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, None, f"fedloom {purpose}".encode()).derive(secret)
