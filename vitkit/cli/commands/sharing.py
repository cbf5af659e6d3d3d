"""The commands that prepare a model for other people."""

from argparse import Namespace

from .common import Output, start_libraries


def push(args: Namespace) -> Output:
    start_libraries()
    from ...formats import registration  # noqa: F401  (so that an export loads too)
    from ...hub import publishing
    from ...inference.training_set import write_summary
    from ...serving.space import require_servable, space_upload

    if args.space:
        require_servable(args.folder)
    with publishing.prepared(args.folder, args.repo, args.private, write_summary, args.overwrite) as model:
        space = space_upload(model, args.overwrite) if args.space else None  # It may refuse, so before any upload.
        model.send()
        record, lines = model.record(), model.lines()
        if space:
            space.send()
            record |= {f"space_{name}": value for name, value in space.record().items()}
            lines += space.lines()
    yield record, lines


def refresh(args: Namespace) -> Output:
    start_libraries()
    from ...hub.refresh import refresh

    folders = [str(folder) for folder in refresh(args.folder)]
    yield {"refreshed": folders}, [f"Refreshed the code of {folder}" for folder in folders]
