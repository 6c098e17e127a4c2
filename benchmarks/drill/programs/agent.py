"""An agent that calls the policy twice, and leaves a child for Turnlens to end. It is given a ledger."""

import json
import os
import sys
import time
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

PAUSE_SECONDS = 3


def ask(messages: list[dict[str, str]]) -> str:
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    body, connection = json.dumps({"model": "any", "messages": messages}), HTTPConnection(url.netloc)
    connection.request("POST", f"{url.path}/chat/completions", body, headers)
    return str(json.load(connection.getresponse())["choices"][0]["message"]["content"])


def note(**fields: Any) -> None:
    ledger = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
    os.write(ledger, json.dumps(fields).encode() + b"\n")
    os.close(ledger)


def main() -> None:
    if not os.fork():
        time.sleep(3600)
        return
    mark = os.urandom(16).hex()
    messages = [{"role": "user", "content": mark}]
    first = ask(messages)
    note(mark=mark, pid=os.getpid(), at=time.time())
    time.sleep(PAUSE_SECONDS)
    second = ask([*messages, {"role": "assistant", "content": first}, {"role": "user", "content": "More."}])
    note(mark=mark, replies=[first, second], reward=(reward := int(mark[:2], 16)))
    print(json.dumps({"reward": reward}))


if __name__ == "__main__":
    main()
