"""The routes behind `apprentice view`. They only read, and need no model."""

import json
import os
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from apprentice.core.seeds import digest
from apprentice.runs.episode_files import parse_episode
from apprentice.runs.run import Run
from apprentice.server.web import ApiError, Json, api_key, application, page
from apprentice.viewer.browsing import Filter, Place, lines_of, search
from apprentice.viewer.transcripts import headline, transcript

_STAGES = ("untrained", "before", "after")


def viewer(runs: Sequence[Run]) -> Starlette:
    runs = list(dict.fromkeys(runs))
    root = os.path.commonpath([run.path.parent for run in runs])

    def run_of(request: Request) -> Run:
        if run := next((run for run in runs if _key(run) == request.path_params["run"]), None):
            return run
        raise ApiError(404, "There is no such run.")

    def overview(request: Request) -> Response:
        watched = (f for run in runs for f in (run.info_file, run.metrics_file, run.summary_file))
        version = digest(*map(_key, runs), *map(_stamp, watched))
        if request.query_params.get("known") == version:
            return _json(None)
        shown = [
            {"key": _key(run), "name": str(run.path.relative_to(root))}
            | {"settings": run.info["settings"], "summary": run.summary, "metrics": run.metrics}
            for run in runs
        ]
        return _json({"version": version, "runs": shown})

    def episodes(request: Request) -> Response:
        given = {name: value for name, value in request.query_params.items() if value}
        start = _read(Place, given.pop("start").split(",")) if "start" in given else None
        wanted = _read(Filter, given)
        found, rest = search(run_of(request), wanted, start)
        return _json({"episodes": [headline(e) | {"place": p} for p, e in found], "rest": rest})

    def group(request: Request) -> Response:
        run, update = run_of(request), request.path_params["update"]
        lines = list(lines_of(run.episodes_file(update)))
        if (place := request.path_params["place"]) >= len(lines):
            raise ApiError(404, "There is no such episode.")
        number, settings = parse_episode(lines[place]).group, run.info["settings"]
        mark = f'"group": {number},'.encode()
        found = ((n, parse_episode(line)) for n, line in enumerate(lines) if mark in line)
        members = ((n, episode) for n, episode in found if episode.group == number)
        return _json([transcript(episode, settings) | {"place": n} for n, episode in members])

    def evaluations(request: Request) -> Response:
        paths = {stage: run_of(request).evaluation_file(stage) for stage in _STAGES}
        return _json({s: _headlines(f, _stamp(f)) for s, f in paths.items() if f.exists()})

    def stages(request: Request) -> Response:
        run, place = run_of(request), min(request.path_params["place"], 2**62)
        found = {
            stage: transcript(parse_episode(line), run.info["settings"])
            for stage in _STAGES
            for line in islice(lines_of(run.evaluation_file(stage)), place, place + 1)
        }
        if not found:
            raise ApiError(404, "There is no such held-out task.")
        return _json(found)

    plotly = str(files("plotly") / "package_data" / "plotly.min.js")
    routes = [
        Route("/api/runs", overview),
        Route("/api/runs/{run}/episodes", episodes),
        Route("/api/runs/{run}/episodes/{update:int}/{place:int}", group),
        Route("/api/runs/{run}/evaluations", evaluations),
        Route("/api/runs/{run}/evaluations/{place:int}", stages),
        Route("/plotly.js", lambda _: FileResponse(plotly)),
    ]
    return application([*routes, *page("apprentice.viewer")], api_key())


def _key(run: Run) -> str:
    """A run's name in links. Its template, written as it starts, tells apart runs of one folder."""
    return digest(os.fspath(run.path), _stamp(run.template_file))[:12]


@lru_cache(maxsize=12)
def _headlines(file: Path, stamp: object) -> list[Json]:
    return [headline(parse_episode(line)) for line in lines_of(file)]


def _stamp(file: Path) -> object:
    return file.exists() and (file.stat().st_mtime_ns, file.stat().st_size)


def _read(kind: Any, given: object) -> Any:
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        raise ApiError(400, f"{error.errors()[0]['input']!r}: {error.errors()[0]['msg']}") from None


def _json(value: object) -> Response:
    """In ASCII, since a tool's text may hold lone surrogates."""
    return Response(json.dumps(value), media_type="application/json")
