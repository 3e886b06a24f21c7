//! Real services, each with a keep-alive pool to a downstream service and a pool to PostgreSQL, under 32
//! concurrent keep-alive clients whose traces are half unsampled.

use kernspan_tests::Service;

fn uvicorn(options: &str) -> Service {
    let command = "-m uvicorn fastapi_orders:app --port 0 --workers 2 --no-access-log";
    // A busy machine must not make it close a client's connection, or replace a worker.
    let patience = "--timeout-keep-alive 180 --timeout-worker-healthcheck 180";
    Service::python(&format!("{command} {patience} {options}"), 2)
}

#[test]
fn fastapi_requests_own_their_calls_on_asyncio() {
    uvicorn("--loop asyncio --http h11").assert_requests_own_their_calls();
}

#[test]
fn fastapi_requests_own_their_calls_on_uvloop() {
    uvicorn("--loop uvloop --http httptools").assert_requests_own_their_calls();
}

#[test]
fn flask_requests_own_their_calls_under_gunicorn() {
    let command = "-m gunicorn flask_orders:app --bind 127.0.0.1:0 --no-control-socket \
                   --workers 2 --threads 8 --keep-alive 180 --timeout 180";
    Service::python(command, 2).assert_requests_own_their_calls();
}

#[test]
fn aiohttp_requests_own_their_calls_on_asyncio() {
    Service::python("-m aiohttp_orders asyncio", 1).assert_requests_own_their_calls();
}

#[test]
fn aiohttp_requests_own_their_calls_on_uvloop() {
    Service::python("-m aiohttp_orders uvloop", 1).assert_requests_own_their_calls();
}

#[test]
fn go_requests_own_their_calls() {
    Service::go("orders").assert_requests_own_their_calls();
}
