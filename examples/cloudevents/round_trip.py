"""Publishes a CloudEvent, then receives it as a Service would. Usage: round_trip.py SWITCH_URL PORT"""

import sys
import urllib.request
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

from cloudevents.core.bindings.http import HTTPMessage, from_http_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent


class Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        event = from_http_event(HTTPMessage(dict(self.headers), body))
        print(event.get_type(), event.get_subject(), event.get_data())
        self.send_response(HTTPStatus.NO_CONTENT)
        self.end_headers()


def main(switch: str, port: str) -> None:
    attributes = {"type": "org.example.order.placed", "source": "/shop", "subject": "eu/1042"}
    message = to_structured_event(CloudEvent(attributes, {"total": 25}))
    with HTTPServer(("127.0.0.1", int(port)), Sink) as server:
        request = urllib.request.Request(f"{switch}/v1/publish/app:shop", message.body, message.headers)
        urllib.request.urlopen(request).close()
        server.handle_request()


main(*sys.argv[1:])
