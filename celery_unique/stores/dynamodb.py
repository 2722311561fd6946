"""Records in a DynamoDB table, which is created when it is first missed."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store
from celery_unique.stores.failures import fail
from celery_unique.stores.per_process import PerProcess
from celery_unique.stores.urls import TIMEOUT, address, flag, refuse_unknown, seconds, split

_CLIENT_OPTIONS = (
    "region_name",
    "endpoint_url",
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "verify",
)
_CELERY_ONLY = ("read", "write", "ttl_seconds")

_FIXES = {
    r"UnrecognizedClient|Signature|ClientTokenId|AuthenticationToken|ExpiredToken|CredentialsError"
    r"|ProfileNotFound": "Check the AWS credentials.",
    r"AccessDenied": "Grant this action on the table, or create the table beforehand.",
    r"ResourceNotFound": "Create the table, or set the store option create_table.",
    r"Validation|Region|ValueError": "Check the region, the endpoint, and the table and its key.",
    r"CERTIFICATE_VERIFY_FAILED": "Check endpoint_url and verify.",
}


class DynamoDBStore(Store):
    """Items of `id`, `record_value` and `expires_at`, and a `ttl` for the service to go by."""

    def __init__(
        self,
        table: str = "celery_unique",
        create_table: bool = True,
        timeout: float = TIMEOUT,
        **client_options: Any,
    ) -> None:
        if not re.fullmatch(r"[\w.-]{3,255}", str(table), re.ASCII):
            raise ConfigurationError("A DynamoDB table's name is 3 to 255 of A-Z a-z 0-9 _ . -")
        self._table = table
        self._may_create = flag("create_table", create_table)
        self._timeout = seconds("timeout", timeout)
        self._options = client_options
        self._client = PerProcess(self._connect)

    def swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float) -> bytes | None:
        if expected is None and new is None:
            return self.get(key)
        # The service takes days to delete an expired item, so every read checks the expiry.
        now = time.time()
        values: dict[str, Any] = {":now": {"N": repr(now)}}
        condition = "attribute_not_exists(expires_at) OR expires_at <= :now"
        if expected is not None:
            values[":expected"] = {"B": expected}
            condition = "expires_at > :now AND record_value = :expected"
        request = {
            "ConditionExpression": condition,
            "ExpressionAttributeValues": values,
            "ReturnValuesOnConditionCheckFailure": "ALL_OLD",
        }
        with self._errors():
            try:
                if new is None:
                    self._call("delete_item", Key={"id": {"S": key}}, **request)
                else:
                    self._call("put_item", Item=_item(key, new, now + ttl), **request)
            except exceptions.ClientError as error:
                if _code(error) != "ConditionalCheckFailedException":
                    raise
                return _live(error.response.get("Item"), now)
        return expected

    def get(self, key: str) -> bytes | None:
        with self._errors():
            reply = self._call("get_item", Key={"id": {"S": key}}, ConsistentRead=True)
        return _live(reply.get("Item"), time.time())

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        request: dict[str, Any] = {"ConsistentRead": True}
        while True:
            with self._errors():
                page = self._call("scan", **request)
            for item in page["Items"]:
                key, value = item["id"]["S"], _live(item, time.time())
                if key.startswith(prefix) and value is not None:
                    yield key, value
            if "LastEvaluatedKey" not in page:
                return
            request["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    def clock(self) -> float | None:
        with self._errors():
            reply = self._call("get_item", Key={"id": {"S": "clock"}})
        date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        return parsedate_to_datetime(date).timestamp() if date else None

    def hazards(self) -> list[str]:
        with self._errors():
            expiry = self._call("describe_time_to_live")["TimeToLiveDescription"]
        if expiry["TimeToLiveStatus"].startswith("ENABL") and expiry["AttributeName"] == "ttl":
            return []
        return [f"{self} never deletes expired items. Turn on Time to Live for the attribute ttl."]

    def close(self) -> None:
        if client := self._client.pop():
            client.close()

    def _connect(self) -> Any:
        config = Config(
            connect_timeout=self._timeout,
            read_timeout=self._timeout,
            retries={"total_max_attempts": 1},
            max_pool_connections=100,
        )
        return boto3.Session().client("dynamodb", config=config, **self._options)

    def _call(self, operation: str, **request: Any) -> Any:
        call = getattr(self._client.get(), operation)
        try:
            return call(TableName=self._table, **request)
        except exceptions.ConnectionClosedError:
            pass  # An idle connection had gone stale.
        except exceptions.ClientError as error:
            if _code(error) != "ResourceNotFoundException" or not self._may_create:
                raise
            self._create_table()
        return call(TableName=self._table, **request)

    def _create_table(self) -> None:
        client = self._client.get()
        try:
            client.create_table(
                TableName=self._table,
                KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
                AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
                BillingMode="PAY_PER_REQUEST",
            )
            ours = True
        except client.exceptions.ResourceInUseException:
            ours = False
        patience = {"Delay": 1, "MaxAttempts": 60}
        client.get_waiter("table_exists").wait(TableName=self._table, WaiterConfig=patience)
        if ours:
            expiry = {"Enabled": True, "AttributeName": "ttl"}
            client.update_time_to_live(TableName=self._table, TimeToLiveSpecification=expiry)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
            what = str(error) if isinstance(error, exceptions.SSLError) else _code(error)
            fix = next((fix for pattern, fix in _FIXES.items() if re.search(pattern, what)), None)
            secrets = [
                self._options.get(f"aws_{s}") for s in ("secret_access_key", "session_token")
            ]
            fail(self, error, fix, secrets)

    def __str__(self) -> str:
        where = self._options.get("region_name") or ""
        if endpoint := self._options.get("endpoint_url"):
            url = split(endpoint)
            where = address(url.host, url.port or (443 if url.scheme == "https" else 80))
        return f"dynamodb://{where}/{self._table}"


def _item(key: str, value: bytes, expires_at: float) -> dict[str, Any]:
    return {
        "id": {"S": key},
        "record_value": {"B": value},
        "expires_at": {"N": repr(expires_at)},
        "ttl": {"N": str(math.ceil(expires_at))},
    }


def _live(item: dict[str, Any] | None, now: float) -> bytes | None:
    if item and "expires_at" in item and float(item["expires_at"]["N"]) > now:
        return bytes(item["record_value"]["B"])
    return None


def _code(error: Exception) -> str:
    if isinstance(error, exceptions.ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return type(error).__name__


def from_url(url: str, options: dict[str, Any]) -> Store:
    parts = split(url)
    given = {
        "aws_access_key_id": parts.username,
        "aws_secret_access_key": parts.password,
        "region_name": parts.host,
        "table": parts.path.strip("/"),
    }
    # As in Celery, an address in the region's place means a local emulator.
    if re.fullmatch(r"localhost|[\d.]+|.*:.*", parts.host or ""):
        given["endpoint_url"] = f"http://{address(parts.host, parts.port or 8000)}"
        given["region_name"] = "us-east-1"
    query = {name: value for name, value in parts.query.items() if name not in _CELERY_ONLY}
    options = {name: value for name, value in given.items() if value} | query | options
    refuse_unknown("DynamoDB", options, (*_CLIENT_OPTIONS, "table", "create_table", "timeout"))
    if ("aws_access_key_id" in options) != ("aws_secret_access_key" in options):
        raise ConfigurationError(
            "Give DynamoDB both the access key's id and its secret, or neither."
        )
    if not re.match(r"https?://", options.get("endpoint_url") or "https://"):
        raise ConfigurationError("The store option endpoint_url starts with https:// or http://.")
    return DynamoDBStore(**options)
