"""Score a web export in Chromium, through its page, against Python's exact answers.

    python scripts/browser.py MODEL SITE TEST_FOLDER --store answers.json [--seconds 60]

The store keeps what is done, so a run can be cut short and taken up again; photos go in a fixed, shuffled order.
With `--closest-first` those go first whose two best logits lie nearest, since rounding can change no other label.
With `--transformers-js DIR`, where `npm install @huggingface/transformers` was run, its pipeline answers instead.
"""

import argparse
import csv
import functools
import json
import math
import random
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import sync_playwright

BATCH = 8
IN_NODE = """
import { env, pipeline } from "@huggingface/transformers";
import { createInterface } from "node:readline";
env.allowRemoteModels = false;
const classify = await pipeline("image-classification", process.argv[1]);
for await (const line of createInterface(process.stdin)) console.log(JSON.stringify(await classify(JSON.parse(line))));
"""
IN_BROWSER = """async () => {
    const { env, pipeline } = await import("/library/@huggingface/transformers/dist/transformers.js");
    Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/" });
    const paths = env.backends.onnx.wasm.wasmPaths;
    for (const [kind, url] of Object.entries(paths)) {
        paths[kind] = `${location.origin}/library/onnxruntime-web/dist/${url.split("/").pop()}`;
    }
    window.classify = await pipeline("image-classification", "site");
}"""


def exact_answers(model: Path, data: Path) -> list[dict]:
    from common import cached_answers

    from vitkit.formats.opening import read_architecture
    from vitkit.inference.training_set import require_abstainer

    (logits, pooled), split = cached_answers(model, data)
    config, abstainer = read_architecture(model), require_abstainer(model)
    chances, statuses, photos = abstainer.task.chances(logits), abstainer.statuses(logits, pooled), []
    for file, (truth,), row, status in zip(split, split.labels, chances, statuses, strict=True):
        scores = dict(zip(config.labels, row.tolist(), strict=True))
        photos.append({"file": str(Path(file).resolve()), "truth": truth, "scores": scores, "status": status})
    random.Random(0).shuffle(photos)
    return photos


@contextmanager
def browsing(**folders: Path):
    """A page on a plain host, which serves each folder under its name."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        for name, folder in folders.items():
            Path(root, name).symlink_to(folder.resolve())
        server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        page.set_default_timeout(300_000)
        yield page


@contextmanager
def through_the_page(site: Path):
    def answer(files: list[str]) -> list[dict]:
        first = len(given)
        given.extend(files)
        buffers = [Path(file).read_bytes() for file in files]
        page.set_input_files(
            "#files", [{"name": str(first + i), "mimeType": "", "buffer": each} for i, each in enumerate(buffers)]
        )
        page.get_by_text(f"{len(given):,} photo{'s' if len(given) > 1 else ''} done", exact=True).wait_for()
        with page.expect_download() as saving:
            page.click("#save")
        rows = csv.DictReader(saving.value.path().read_text("utf-8-sig").splitlines())
        return [row for row in rows if row["rank"] == "1"][first:]

    given = []
    with browsing(site=site) as page:
        page.goto("/site/")
        page.wait_for_selector("#loading[hidden]", state="attached")
        yield answer


@contextmanager
def pipeline_in_browser(site: Path, installed: Path, data: Path):
    def answer(files: list[str]) -> list[dict]:
        urls = [f"/photos/{Path(file).relative_to(data.resolve()).as_posix()}" for file in files]
        return [each[0] for each in page.evaluate("urls => classify(urls)", urls)]

    with browsing(site=site, library=installed / "node_modules", photos=data) as page:
        page.goto("/")
        page.evaluate(IN_BROWSER)
        yield answer


@contextmanager
def pipeline_in_node(site: Path, installed: Path):
    def answer(files: list[str]) -> list[dict]:
        print(json.dumps(files), file=node.stdin, flush=True)
        return [each[0] for each in json.loads(node.stdout.readline())]

    command = ["node", "--input-type=module", "--eval", IN_NODE, site.resolve()]
    with subprocess.Popen(command, cwd=installed, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        yield answer


def lead(photo: dict) -> float:
    """Of Python's best logit over its second."""
    second, best = sorted(photo["scores"].values())[-2:]
    return math.log(best / max(second, 1e-30))


def report(photos: list[dict], site: Path, way: str) -> dict:
    done = [photo for photo in photos if way in photo]
    best = [max(photo["scores"], key=photo["scores"].get) for photo in done]

    def share(flags) -> float:
        return round(100 * sum(flags) / len(done), 1)

    changed = [photo for label, photo in zip(best, done, strict=True) if label != photo[way]["label"]]
    gaps = sorted(abs(float(photo[way]["score"]) - photo["scores"][photo[way]["label"]]) for photo in done)
    return {
        "photos": f"{len(done)} of {len(photos)}",
        "site_mb": round(sum(file.stat().st_size for file in site.rglob("*") if file.is_file()) / 1e6, 1),
        "python": share(label == photo["truth"] for label, photo in zip(best, done, strict=True)),
        way: share(photo[way]["label"] == photo["truth"] for photo in done),
        "changed": len(changed),
        "mended": sum(photo[way]["label"] == photo["truth"] for photo in changed),
        "broken": sum(max(photo["scores"], key=photo["scores"].get) == photo["truth"] for photo in changed),
        "widest_lead_changed": round(max(map(lead, changed), default=0), 2),
        "least_lead_left": round(min((lead(photo) for photo in photos if way not in photo), default=math.inf), 2),
        "same_status": share(photo["status"] == photo[way]["status"] for photo in done) if way == "page" else None,
        "mean_score_gap": round(sum(gaps) / len(gaps), 4),
        "least_seconds_each": round(min(photo[way]["seconds"] for photo in done), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "site", "data":
        parser.add_argument(name, type=Path)
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--closest-first", action="store_true")
    parser.add_argument("--transformers-js", type=Path, metavar="DIR")
    parser.add_argument("--node", action="store_true", help="run transformers.js in Node, and not in Chromium")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    if not args.store.exists():
        args.store.write_text(json.dumps(exact_answers(args.model, args.data)))
    photos = json.loads(args.store.read_text())
    if args.transformers_js is None:
        way, answering = "page", through_the_page(args.site)
    elif args.node:
        way, answering = "pipeline_in_node", pipeline_in_node(args.site, args.transformers_js)
    else:
        way, answering = "pipeline_in_browser", pipeline_in_browser(args.site, args.transformers_js, args.data)

    if waiting := [photo for photo in photos if way not in photo]:
        if args.closest_first:
            waiting.sort(key=lead)
        with answering as answer:
            for start in range(0, len(waiting), BATCH):
                batch, began = waiting[start : start + BATCH], time.monotonic()
                for photo, found in zip(batch, answer([photo["file"] for photo in batch]), strict=True):
                    photo[way] = found | {"seconds": (time.monotonic() - began) / len(batch)}
                args.store.write_text(json.dumps(photos))
                if time.monotonic() > deadline:
                    break
    print(json.dumps(report(photos, args.site, way)))


if __name__ == "__main__":
    main()
