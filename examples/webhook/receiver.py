"""Prints the webhooks that are signed with $SIGNING_KEY. Usage: receiver.py PORT"""

import os
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

VERIFIER = Webhook(os.environ["SIGNING_KEY"])


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            VERIFIER.verify(body, dict(self.headers), json_parse=False)
        except WebhookVerificationError as error:
            self.send_error(HTTPStatus.UNAUTHORIZED, str(error))
            return
        print(self.headers["webhook-id"], repr(body), flush=True)
        self.send_response(HTTPStatus.NO_CONTENT)
        self.end_headers()


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Receiver).serve_forever()
