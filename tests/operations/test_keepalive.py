"""Idle connections stay usable. Both tests look at one idle spell, since gRPC's intervals are long."""

import time
from types import SimpleNamespace

import grpc
import pytest

import veildex
from operations.relay import Relay

RELAY_MEMORY_S = 18
PING_INTERVAL_S = 6
IDLE_S = 4.5 * PING_INTERVAL_S  # A server that forbids such pings hangs up at the fourth.


@pytest.fixture(scope="module")
def after_idling(site):
    options = {
        "grpc.enable_http_proxy": 0,
        "grpc.keepalive_time_ms": PING_INTERVAL_S * 1000,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
    }
    with (
        Relay(site.server.address, RELAY_MEMORY_S) as our_relay,
        Relay(site.server.address, RELAY_MEMORY_S) as stock_relay,
        veildex.connect(our_relay.address, site.server.token, timeout_s=5) as client,
        grpc.insecure_channel(stock_relay.address, list(options.items())) as channel,
    ):
        check_health = channel.unary_unary("/grpc.health.v1.Health/Check")
        check_health(b"", timeout=30)
        client.galleries()
        time.sleep(IDLE_S)
        yield SimpleNamespace(
            client=client, our_relay=our_relay, check_health=check_health, stock_relay=stock_relay
        )


def test_an_idle_client_outlasts_a_relay_that_forgets(after_idling):
    assert "café" in after_idling.client.galleries()
    assert after_idling.our_relay.connections == 1


def test_a_stock_client_may_ping_while_idle(after_idling):
    assert after_idling.stock_relay.goodbyes == []
    assert after_idling.check_health(b"", timeout=5) == b"\x08\x01"  # SERVING
    assert after_idling.stock_relay.connections == 1
