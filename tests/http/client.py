"""Python's http.client against the test site, on one connection: client.py PORT"""
import http.client
import sys
from collections.abc import Iterable

connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=30)
connection.connect()
socket = connection.sock


def send_request(
    method: str, target: str, body: bytes | Iterable[bytes] | None = None, **headers: str
) -> tuple[int, bytes]:
    connection.request(method, target, body, headers)
    response = connection.getresponse()
    return response.status, response.read()


data = bytes(range(256)) * 100
assert send_request("GET", "/") == (200, b"hello")
assert send_request("HEAD", "/") == (200, b"")
assert send_request("POST", "/whole", data) == (200, data)
assert send_request("PUT", "/echo", iter([data, b"end"])) == (200, data + b"end")
assert send_request("POST", "/whole", b"asked", Expect="100-continue") == (200, b"asked")
assert send_request("POST", "/ignore", data) == (200, b"ignored")
assert send_request("GET", "/show/?a=b+%C3%A9")[1].decode().splitlines()[1] == "?a=b \u00e9"
assert send_request("DELETE", "/")[0] == 405
assert send_request("GET", "/missing")[0] == 404
assert connection.sock is socket
