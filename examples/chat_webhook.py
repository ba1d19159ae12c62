#!/usr/bin/env python3
"""Posts a job's events to a chat webhook. It needs only the standard library.

    export CHAT_WEBHOOK_URL=...
    rankwarden run --on-event 'python3 examples/chat_webhook.py' train.py

Name events as arguments to post only those. The body is `{"text": ...}`, as Slack and Mattermost take it.
"""

import html
import json
import os
import re
import sys
import time
import urllib.error
import urllib.request

TRIES, TIMEOUT = 3, 5


def as_text(message):
    """The message quotes the job's own errors, which must not become links or mentions."""
    return re.sub(r"@(?=\w)", "@\N{ZERO WIDTH SPACE}", html.escape(message, quote=False))


def post(url, text):
    """Returns what went wrong. That never includes the URL, which is a secret."""
    request = urllib.request.Request(url, json.dumps({"text": text}).encode(), {"Content-Type": "application/json"})
    for pause in range(TRIES):
        time.sleep(pause)
        try:
            urllib.request.urlopen(request, timeout=TIMEOUT).close()
            return None
        except urllib.error.HTTPError as error:
            problem = f"the webhook answered {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except OSError as error:
            problem = f"cannot reach the webhook: {getattr(error, 'reason', error)}"
    return problem


def main(wanted):
    url = os.environ.get("CHAT_WEBHOOK_URL", "")
    if not re.fullmatch(r"https?://[!-~]+", url):
        return "set CHAT_WEBHOOK_URL to the webhook's address"
    event = json.loads(sys.stdin.readline())
    if wanted and event["event"] not in wanted:
        return None
    return post(url, as_text(f"{event['message']} [{event['id']} on {event['host']}]"))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
