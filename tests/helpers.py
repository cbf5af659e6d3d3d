import functools
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from vitkit import ViTConfig, ViTForImageClassification
from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data

COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (210, 50, 40)}
SHAPE = {"image_size": 16, "patch_size": 4, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY = SHAPE | {"intermediate_size": 64}
AWKWARD_NAMES = "<script>alert(1)<script>", 'it\'s "x" & co; y', "猫的照片"
WITHOUT_VITKIT = "import sys; sys.modules['vitkit'] = None\n"


def perturb(model, noise=0.1):
    """So that no bias is zero and no norm is the identity, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(noise * torch.randn_like(parameter))
        for buffer in model.usual_patches.buffers() if getattr(model, "usual_patches", None) else ():
            buffer.add_(noise * torch.randn_like(buffer))
    return model.eval()


def tiny_model(noise=0.1, **changes):
    torch.manual_seed(0)
    labels = {} if "id2label" in changes else {"num_labels": 3}
    return perturb(ViTForImageClassification(ViTConfig(**TINY | labels | changes)), noise)


def picture(colour, seed, size=(20, 24)):
    noise = np.random.default_rng(seed).normal(0, 25, (*size, 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))


def pairs(count):
    return [(picture(list(COLOURS.values())[i % 3], i), i % 3) for i in range(count)]


def marked(count, seed=0):
    """Noise, with a small bright mark in half of the images. The maximum over the patches finds it."""
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        pixels = rng.normal(100, 12, (16, 16, 3)) + rng.normal(0, 12, 3)
        top, left = 4 * rng.integers(4, size=2)
        pixels[top : top + 2, left : left + 2] += 55 * (i % 2)
        rows.append((Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "marked" if i % 2 else "clean"))
    return rows


def make_photos(folder, per_class=14, names=tuple(COLOURS)):
    for c, (name, colour) in enumerate(zip(names, COLOURS.values(), strict=False)):
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            picture(colour, 1000 * c + i).save(folder / name / f"{i}.png")
    return folder


def python(*arguments, env=None, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=240, **options)
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=0)


def put(root, *names):
    """A small picture under each name, each different from the others."""
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture((9, 9, 9), i, (4, 4)).save(root / name, "PNG")
    return root


def counts(source, **options):
    return {name: split.counts() for name, split in load_data(source, ReadOptions(**options)).splits.items()}


def scene(seed, side=128):
    """A picture with detail at every scale, as a photo has."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((side, side)) for n in (3, 12, 40)]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def save_towers(folder, family):
    """A random model of SigLIP's or CLIP's family, with a tokenizer."""
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "a", "photo", "of", "this", "is", ".", *COLOURS, "pink"]
    text = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text |= {"vocab_size": len(words), "max_position_embeddings": 8, "eos_token_id": 2}
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(family, text_config=text, vision_config=TINY))
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    hf.ViTImageProcessor(size=16).save_pretrained(folder)
    return folder


@contextmanager
def hosting(folder):
    """With no special headers. Yields its URL, and the requests that it has had."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(f"{self.command} {self.path}")

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()
