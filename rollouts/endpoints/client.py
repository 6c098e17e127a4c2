"""Asks an endpoint from many threads: paced, and retried.

The providers' SDKs are not used, since they retry a spent quota, pace nothing across threads, and would send
the key in this machine's environment to whichever server an endpoint names.
"""

import json
import math
import random
import threading
import time
from typing import Any

import httpx

from rollouts.endpoints import Api, Endpoint, Prompt, Reply, Unanswered
from rollouts.endpoints.anthropic import Anthropic
from rollouts.endpoints.errors import Lasting, Passing, error_of
from rollouts.endpoints.openai import OpenAi
from rollouts.http_clients import TooLarge, client_for, fetch
from rollouts.text import well_formed

_APIS: dict[str, Api] = {"openai": OpenAi(), "anthropic": Anthropic()}
_LONGEST_BACK_OFF = 60
_LONGEST_RETRY_AFTER = 600
_REST_SECONDS = 30
"""Once an endpoint is given up on, requests fail at once for this long, not each after its own retries."""
_HIDDEN_TOKENS = 1000
"""Allowed for what a provider adds to a prompt, such as its instructions on tools."""


class EndpointClient:
    writes = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._api = endpoint, _APIS[endpoint.api]
        self._url = self._api.url(endpoint.url)
        self.name, self.concurrency = endpoint.model, endpoint.concurrency
        self.identity = json.dumps([self._url, endpoint.model, endpoint.options], sort_keys=True)
        self._http = client_for(
            self._url,
            headers={"Content-Type": "application/json", **self._api.headers(endpoint.key)},
            timeout=httpx.Timeout(endpoint.timeout_seconds, connect=min(endpoint.timeout_seconds, 10)),
            limits=httpx.Limits(max_connections=None),
        )
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._next_start = self._held_until = self._answered_at = self._rests_until = -math.inf
        self._cause = ""

    def most_cost(self, prompt: Prompt) -> float:
        """No tokenizer makes more tokens than there are bytes."""
        return self._endpoint.cost(len(self._body(prompt)) + _HIDDEN_TOKENS, prompt.max_tokens)

    def ask(self, prompt: Prompt) -> Reply:
        reply = self._read(self._post_until_answered(self._body(prompt)))
        known = reply.input_tokens or reply.output_tokens
        # A server that reports no usage must not get round the cap.
        cost = (
            self._endpoint.cost(reply.input_tokens, reply.output_tokens) if known else self.most_cost(prompt)
        )
        return reply.model_copy(update={"cost": cost})

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _body(self, prompt: Prompt) -> bytes:
        body = {**self._endpoint.options, "model": self._endpoint.model, **self._api.body(prompt)}
        return well_formed(json.dumps(body, ensure_ascii=False)).encode()

    def _read(self, answer: httpx.Response) -> Reply:
        try:
            whole: Any = json.loads(well_formed(json.dumps(answer.json(), ensure_ascii=False)))
            return self._api.reply(whole)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Unanswered(f"the answer is not in the {self._endpoint.api} format") from error

    def _post_until_answered(self, body: bytes) -> httpx.Response:
        began, attempt = time.monotonic(), 0
        while True:
            try:
                return self._post(body)
            except Lasting as error:
                raise self._give_up(str(error)) from error
            except Passing as error:
                if attempt == self._endpoint.retries or (error.retry_after or 0) > _LONGEST_RETRY_AFTER:
                    cause = f"{error}, on try {attempt + 1}"
                    raise (
                        self._give_up(cause) if self._answered_at < began else Unanswered(cause)
                    ) from error
                self._back_off(error, attempt)
            attempt += 1

    def _post(self, body: bytes) -> httpx.Response:
        self._wait_for_turn()
        try:
            answer = fetch(self._http, "POST", self._url, content=body)
        except TooLarge as error:
            raise Unanswered(f"the endpoint {error}") from error
        except httpx.RequestError as error:
            raise Passing(f"the endpoint did not answer ({type(error).__name__})") from error
        if not answer.is_success:
            raise error_of(answer, self._endpoint.key)
        self._answered_at = time.monotonic()
        return answer

    def _back_off(self, error: Passing, attempt: int) -> None:
        usual = min(2.0**attempt, _LONGEST_BACK_OFF) * random.SystemRandom().uniform(0.75, 1)
        seconds = usual if error.retry_after is None else error.retry_after
        if error.for_all:
            with self._lock:
                self._held_until = max(self._held_until, time.monotonic() + seconds)
        self._closed.wait(seconds)

    def _wait_for_turn(self) -> None:
        """Evenly spaced, since providers enforce a limit per minute over seconds."""
        rate = self._endpoint.requests_per_minute
        while not self._closed.is_set():
            with self._lock:
                if (now := time.monotonic()) < self._rests_until:
                    raise Unanswered(self._cause)
                if (start := max(self._next_start, self._held_until)) <= now:
                    self._next_start = now + (60 / rate if rate else 0)
                    return
            self._closed.wait(start - now)
        raise Unanswered("the job has stopped")

    def _give_up(self, cause: str) -> Unanswered:
        with self._lock:
            self._cause, self._rests_until = cause, time.monotonic() + _REST_SECONDS
        return Unanswered(cause)
