"""The routes: the page, the API and its description."""

from functools import partial
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .. import __version__
from ..image_reading import ImageError, image_name
from ..pages.rendering import render
from ..support.answers import USUAL_TOP_K
from .admission import MOST_BYTES, MOST_MEGABYTES, MOST_WAITING, TOO_LARGE, Admission, require_own_site
from .answering import Answerer
from .hub_api import Error, HubPrediction, JsonBody, first_fault

_TOP_K = Query(ge=1, description="How many labels to give. A multi-label model gives more if more apply.")
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"model": Error, "description": "The image cannot be read, or a parameter is wrong."},
    413: {"model": Error, "description": f"The image is larger than {MOST_MEGABYTES} MB."},
    429: {"model": Error, "description": f"{MOST_WAITING} images are waiting, or their room is full. See Retry-After."},
    "default": {"model": Error, "description": "Any other failure."},
}
_BODIES = {
    "image/*": {"schema": {"type": "string", "format": "binary", "description": "An image file's bytes."}},
    "application/json": {"schema": {"$ref": "#/components/schemas/JsonBody"}},
}


def build_app(answerer: Answerer, description: dict[str, Any], is_local: bool) -> FastAPI:
    """`description` is that of `pages.trying`. `is_local` says that only this computer can connect."""

    async def own_site(request: Request) -> None:
        require_own_site(request, is_local)

    app = FastAPI(
        title=description["name"],
        version=__version__,
        openapi_url=None,  # FastAPI's own pages load their scripts from the web.
        dependencies=[Depends(own_site)],
        exception_handlers=dict.fromkeys(_FAULTS, _refusal),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    admission = Admission()

    @app.post(
        "/predict",
        response_model=list[HubPrediction],
        response_model_exclude_none=True,
        response_description="The labels, best first.",
        responses=_REFUSALS,
        openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
    )
    async def predict(request: Request, top_k: Annotated[int, _TOP_K] = USUAL_TOP_K) -> Any:
        """Label one image, as the Hugging Face Hub's image-classification API does."""
        return await admission.answer(request, partial(answerer.predictions, top_k=top_k))

    @app.get("/health", response_description='{"status": "ok", "waiting": the number of images not yet answered}')
    async def health() -> dict[str, Any]:
        """It answers once the model is ready, and also while the queue is full."""
        return {"status": "ok", "waiting": admission.waiting}

    @app.post("/preview", include_in_schema=False)
    async def preview(request: Request) -> Response:
        return Response(await admission.answer(request, answerer.preview), media_type="image/jpeg")

    @app.post("/heat-map", include_in_schema=False)
    async def heat_map(request: Request, label: str) -> Response:
        picture = await admission.answer(request, partial(answerer.heat_map, label=label))
        return Response(picture, media_type="image/jpeg")

    schema = _schema(app)
    content = description | {"fingerprint": answerer.fingerprint, "most_bytes": MOST_BYTES, "too_large": TOO_LARGE}
    _add_fixed(app, "/", HTMLResponse(render("serving/page.html.jinja", content, is_local=is_local)))
    _add_fixed(app, "/docs", HTMLResponse(render("serving/docs.html.jinja", None, schema=schema)))
    _add_fixed(app, "/openapi.json", JSONResponse(schema))
    return app


def _add_fixed(app: FastAPI, path: str, response: Response) -> None:
    async def reply() -> Response:
        return response

    app.add_api_route(path, reply, methods=["GET", "HEAD"], include_in_schema=False)


def _schema(app: FastAPI) -> dict[str, Any]:
    """FastAPI does not know the JSON body, since the route reads that itself."""
    schema, inputs = app.openapi(), JsonBody.model_json_schema(ref_template="#/components/schemas/{model}")
    schema["components"]["schemas"] |= inputs.pop("$defs") | {"JsonBody": inputs}
    return schema


_FAULTS = HTTPException, RequestValidationError, ImageError, ClientDisconnect, Exception


async def _refusal(_: Request, error: Exception) -> Response:
    """In the Hub's form."""
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        return JSONResponse({"error": first_fault(error.errors())}, 400)
    if isinstance(error, ImageError | ClientDisconnect):
        return JSONResponse({"error": str(error).removeprefix(f"{image_name(b'')}: ")}, 400)
    is_explained = isinstance(error, FloatingPointError | MemoryError)  # Another's text might hold a path.
    return JSONResponse({"error": str(error) if is_explained else "the server failed; its terminal says why"}, 500)
