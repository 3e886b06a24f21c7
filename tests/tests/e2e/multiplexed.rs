//! Sampled and unsampled calls, whose replies overtake each other, on shared HTTP/2 connections: one that was opened
//! before the agent came, and others whose client a request made.

use kernspan_tests::Service;

#[test]
fn go_grpc_calls_get_the_right_parent_or_none() {
    Service::go("relay grpc").assert_right_parent_or_silence();
}

#[test]
fn go_http2_calls_get_the_right_parent_or_none() {
    Service::go("relay h2").assert_right_parent_or_silence();
}

#[test]
fn python_grpc_calls_get_the_right_parent_or_none() {
    Service::python("-m relay grpc", 1).assert_right_parent_or_silence();
}

#[test]
fn python_http2_calls_get_the_right_parent_or_none() {
    Service::python("-m relay h2", 1).assert_right_parent_or_silence();
}

#[test]
fn python_grpc_calls_from_threads_get_the_right_parent_or_none() {
    let command = "-m gunicorn threaded_relay:app --bind 127.0.0.1:0 --no-control-socket \
                   --threads 8 --keep-alive 180 --timeout 180";
    Service::python(command, 1).assert_right_parent_or_silence();
}
