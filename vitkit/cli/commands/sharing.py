"""The commands that prepare a model for other people."""

from argparse import Namespace

from .common import Output, start_libraries


def push(args: Namespace) -> Output:
    start_libraries()
    from ...formats import registration  # noqa: F401  (so that an export loads too)
    from ...hub import publishing
    from ...serving.space import prepare_space, push_space

    space = prepare_space(args.folder, args.repo, args.private) if args.space else None  # before any upload
    urls = {"url": publishing.push(args.folder, args.repo, args.private)}
    if space:
        urls["space_url"] = push_space(args.folder, space)
    yield urls, [f"Pushed to {url}" for url in urls.values()]


def refresh(args: Namespace) -> Output:
    start_libraries()
    from ...hub.refresh import refresh

    folders = [str(folder) for folder in refresh(args.folder)]
    yield {"refreshed": folders}, [f"Refreshed the code of {folder}" for folder in folders]
