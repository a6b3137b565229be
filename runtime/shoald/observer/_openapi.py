"""The OpenAPI document, made from the table of routes so that the two cannot differ."""

import inspect
import re
from importlib.metadata import version
from typing import Any

import msgspec

from shoald.observer._routes import Route

_PART = re.compile(r"\{(\w+)[^}]*\}")
_ANSWER = {
    "type": "object",
    "properties": {"warnings": {"type": "array", "items": {"type": "string"}}},
}
_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_OVERVIEW = """\
Durations are in seconds. A body is JSON of up to 1 MiB, nested up to 32 deep, and has 10 s to
arrive. The listener holds 256 connections, and closes the oldest to take one more.

An answer has `warnings` if a query field is unknown, if no worker offers a submitted task's kind,
or if the hive could not be asked. One that is not JSON has the header `Shoal-Warning` instead.

- 400: a wrong field, an unknown one in a body, or nothing to acknowledge or approve
- 401: no token
- 403: a foreign Host or Origin, or a write to a key under `shoal.`
- 404: no such route, key, decision or task
- 408, 413: the body is too slow, or too large
- 409: a stale `if_version`, a value that breaks the key's contract, or nothing to retry or cancel
- 503: a write timed out, the hive is out of reach, or 64 requests are already waiting
- 507: the board or the task queue is full
"""


def document(routes: list[Route]) -> dict[str, Any]:
    types = list(dict.fromkeys(route.fields for route in routes if route.fields))
    _, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operations = paths.setdefault(_PART.sub(r"{\1}", route.path), {})
        operations[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shoal", "version": version("shoal"), "description": _OVERVIEW},
        "servers": [{"url": ".."}],
        "paths": paths,
        "components": {
            "schemas": schemas | {"Answer": _ANSWER, "Error": _ERROR},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    description = " ".join((inspect.getdoc(route.answer) or "").split())
    is_json = route.content_type == "application/json"
    answer = _json("Answer") if is_json else {route.content_type: {}}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in _PART.findall(route.path)
    ]
    operation: dict[str, Any] = {
        "operationId": route.answer.__name__,
        "description": description,
        "parameters": parameters,
        "security": [{"token": []}, *([{}] if route.method == "GET" else [])],
        "responses": {
            "200": {"description": description, "content": answer},
            "default": {"description": "Why it was refused.", "content": _json("Error")},
        },
    }
    if route.fields and route.method == "GET":
        fields = schemas[route.fields.__name__]["properties"]
        parameters += [{"name": n, "in": "query", "schema": each} for n, each in fields.items()]
    elif route.fields:
        operation["requestBody"] = {"required": True, "content": _json(route.fields.__name__)}
    return operation


def _json(schema: str) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}
