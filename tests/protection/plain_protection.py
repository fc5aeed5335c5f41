"""docs/protection.md in plain loops, with neither NumPy nor veildex."""

import hashlib
import math
import struct
import unicodedata
from statistics import NormalDist


def f32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def stream(key, size, *labels):
    message = b"veildex-1" + key
    for label in labels:
        data = label if isinstance(label, bytes) else unicodedata.normalize("NFC", str(label)).encode()
        message += struct.pack("<I", len(data)) + data
    return hashlib.shake_256(message).digest(size)


def words(key, count, *labels):
    return struct.unpack(f"<{count}I", stream(key, 4 * count, *labels))


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def order(w):
    return sorted(range(len(w)), key=lambda i: (w[i] >> 14, i))


def normalise(x):
    peak = max(abs(value) for value in x)
    u = [f32(value / peak) for value in x]
    g = [round(value * 2**19) for value in u]
    scale = f32(2**19 / math.sqrt(dot(g, g)))
    return [f32(value * scale) for value in u]


def quantise(u):
    return [round(f32(value * 4000)) for value in u]


def hadamard(y):
    if len(y) == 1:
        return y
    pairs = list(zip(hadamard(y[: len(y) // 2]), hadamard(y[len(y) // 2 :]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]


def rotate(u, key, *labels):
    d = len(u)
    n = 2 ** int(math.log2(d))
    rounds = 4 if d >= 64 else 16
    all_words = words(key, rounds * d, *labels)
    y = [round(value * 2**24) for value in u]
    for r in range(rounds):
        w = all_words[r * d : (r + 1) * d]
        y = [y[i] for i in order(w)]
        for bit, start in [(0, 0)] if n == d else [(0, 0), (1, d - n)]:
            signed = [-y[i] if w[i] >> bit & 1 else y[i] for i in range(start, start + n)]
            y[start : start + n] = [round(value / math.sqrt(n)) for value in hadamard(signed)]
        v = [2 * (word >> 2 & 4095) - 4095 for word in w]
        t = 2 * dot(y, v) / dot(v, v)
        y = [round(y[i] - t * v[i]) for i in range(d)]
    return [f32(value / 2**24) for value in y]


def sign(key, u):
    return [int(value > 0) for value in u], 1


def biohash(key, u, bits):
    d, z = len(u), quantise(u)
    axes = [[float(i == j % d) for i in range(d)] for j in range(bits)]
    return [int(dot(z, quantise(rotate(axes[j], key, "frame", j // d))) > 0) for j in range(bits)], 1


def grp_projections(key, u, m, q):
    d, z = len(u), quantise(u)
    directions = []
    for i in range(m):
        draws = struct.unpack(f"<{q * d}H", stream(key, 2 * q * d, "normal", i))
        g = [round(4096 * NormalDist().inv_cdf((draw + 0.5) / 65536)) for draw in draws]
        directions += [g[j * d : (j + 1) * d] for j in range(q)]
    scale = f32(4000 / math.sqrt(max(dot(g, g) for g in directions)))
    projections = [dot(z, [round(f32(value * scale)) for value in g]) for g in directions]
    return [projections[i * q : (i + 1) * q] for i in range(m)]


def iom_grp(key, u, m, q):
    return [each.index(max(each)) for each in grp_projections(key, u, m, q)], math.ceil(math.log2(q))


def iom_urp(key, u, m, p, k):
    d, z = len(u), quantise(u)
    symbols = []
    for i in range(m):
        w = words(key, p * d, "permutation", i)
        products = [1.0] * k
        for factor in range(p):
            chosen = order(w[factor * d : (factor + 1) * d])
            products = [f32(products[j] * (z[chosen[j]] / 32)) for j in range(k)]
        symbols.append(products.index(max(products)))
    return symbols, math.ceil(math.log2(k))


def template(key, embedding, scheme, parameters, center=None, secret=None):
    u = normalise(embedding)
    if center is not None:
        u = normalise([f32(value - f32(mean)) for value, mean in zip(u, center, strict=True)])
    if secret is not None:
        u = rotate(u, key, "subject", secret)
    encode = {"sign": sign, "biohash": biohash, "iom-grp": iom_grp, "iom-urp": iom_urp}[scheme]
    symbols, width = encode(key and stream(key, 32, "scheme", scheme), u, **parameters)
    text = "".join(f"{symbol:0{width}b}" for symbol in symbols)
    return bytes(int(text[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(text), 8))
