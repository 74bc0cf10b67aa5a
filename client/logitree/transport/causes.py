"""What aiohttp, gRPC and tritonclient say of a call that failed, and what it means."""

import re

NOT_OURS = "does not answer as a KServe server does: check the URL's port and path"
# A proxy ends a call so when its replica dies in mid-reply. gRPC's status for it is of no use.
CUT_OFF = re.compile(
    r"Stream removed \((Data frame with END_STREAM|RST_STREAM)|Received RST_STREAM"
)
RESET = re.compile(r".*Received RST_STREAM with error code 8\b")
REFUSED_EARLY = (
    "reset the call, as HAProxy does when a server refuses a gRPC message that is still arriving: "
    "check the API key and the server's --max-body-mb, or use http:// to see the cause"
)

_SILENCES = {
    "Bad status line": "this port does not speak HTTP: if it is the gRPC port, use grpc://",
    "Failed parsing HTTP/2": "this port does not speak gRPC: if it is the HTTP port, use http://",
    "Connect call failed|Connection refused": "no server is listening there",
    "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": "this port has no TLS: use http:// or grpc://",
    "mismatch|Hostname Verification|not in peer certificate": (
        "its certificate is for another host: use the name that it was issued for"
    ),
    "certificate has expired": "its certificate has expired: renew it",
    "CERTIFICATE_VERIFY_FAILED": (
        "its certificate is not trusted: pass its authority's as --ca-cert, or ca_cert in Python"
    ),
    "errors resolving|DNS resolution|name resolution|not known|No address associated": (
        "no host has that name: check its spelling"
    ),
    "[Tt]imed out|FD Shutdown": "it does not answer: check that the server runs, and is not frozen",
    "Server disconnected|Connection reset|Socket closed|End of TCP|payload is not completed": (
        "it closed the connection: check that it still runs, or use https:// or grpcs:// for TLS"
    ),
    CUT_OFF.pattern: "the call was cut off: check that the server behind the proxy still runs",
}
# tritonclient's words for a body that is not an error in JSON, as a proxy's page is not.
_PAGE = re.compile(r"an exception occurred in the client.*?\nresponse: |client received an empty.*")


def of_silence(detail: str) -> str:
    return next((plain for sign, plain in _SILENCES.items() if re.search(sign, detail)), detail)


def of_refusal(url: str, status: str, message: str) -> str:
    page = _PAGE.match(message)
    if status == "UNIMPLEMENTED" or message.startswith("Not Found: POST "):
        return f"{url} {NOT_OURS}"
    return of_page(url, status, message[page.end() :]) if page else message


def of_page(url: str, status: str, body: str) -> str:
    if status in ("404", "405", "501"):
        return f"{url} {NOT_OURS}"
    words = " ".join(re.sub(r"<[^<>]*>", " ", body[:2000]).split())[:200]
    return f"a proxy, or another server, answered with HTTP {status}" + f": {words}" * bool(words)
