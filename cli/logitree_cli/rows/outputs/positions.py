from typing import Any

NAMES: tuple[str, ...] = ()


def rows(result: Any, per: str) -> list[dict[str, Any]]:
    return []


def of_a_chat(result: Any) -> dict[str, Any]:
    return {}
