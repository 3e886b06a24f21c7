use super::{
    backend::{BUSY_FOR, MockBackend, Reply, dead_port},
    *,
};

/// The one warning about the endpoint at `url`.
#[track_caller]
fn warning_about(url: &str, protocol: Protocol) -> String {
    let lines = logged(&match protocol {
        Protocol::Grpc => format!("{url} (grpc)"),
        Protocol::HttpProtobuf => format!("{url}/v1/traces (http/protobuf)"),
    });
    assert_eq!(lines.len(), 1, "{lines:?}");
    lines.concat()
}

#[tokio::test]
async fn spans_arrive_compressed_and_with_their_headers() {
    for (protocol, encoding) in PROTOCOLS
        .into_iter()
        .zip(["grpc-encoding", "content-encoding"])
    {
        let backend = MockBackend::start(&[Reply::Accept]).await;
        let variables = [
            ("HEADERS", "x-key = a%20b, x-team=7"),
            ("COMPRESSION", "GZip"),
        ];
        let account = export(&to_endpoint(&backend.url(), protocol), &variables, 2_500).await;

        assert_account(&account, 2_500, &[]);
        assert_eq!(backend.spans().len(), 2_500);
        let headers = &backend.seen.lock().unwrap().headers[0];
        let sent = ["x-key", "x-team", encoding].map(|name| &headers[name]);
        assert_eq!(sent, ["a b", "7", "gzip"]);
    }
}

#[tokio::test]
async fn a_lone_span_leaves_without_a_flush() {
    let backend = MockBackend::start(&[Reply::Accept]).await;
    let (exporter, account) = start(&to_endpoint(&backend.url(), Protocol::Grpc), &[]);
    for sent in 1..=3 {
        exporter.sink()(writes(1));
        until(|| account.sent() == sent).await;
    }
    assert_eq!(backend.spans().len(), 3);
}

#[tokio::test]
async fn a_busy_backend_gets_the_same_spans_after_the_pause_it_asked_for() {
    for protocol in PROTOCOLS {
        let backend = MockBackend::start(&[Reply::Busy, Reply::Accept]).await;
        let (exporter, account) = start(&to_endpoint(&backend.url(), protocol), &[]);
        exporter.sink()(writes(3));
        until(|| account.sent() == 3).await;

        let seen = backend.seen.lock().unwrap();
        assert_eq!(seen.traces[0], seen.traces[1]);
        assert!(seen.times[1] - seen.times[0] >= BUSY_FOR);
    }
}

#[tokio::test]
async fn a_refusal_is_counted_and_not_retried() {
    for protocol in PROTOCOLS {
        for reply in [Reply::TooLarge, Reply::WebPage] {
            let backend = MockBackend::start(&[reply]).await;
            let account = export(&to_endpoint(&backend.url(), protocol), &[], 3).await;
            assert_account(&account, 0, &[("backend_refused", 3)]);
            assert_eq!(backend.spans().len(), 3);
        }
    }
}

#[tokio::test]
async fn a_partial_success_is_counted_within_the_batchs_size() {
    for protocol in PROTOCOLS {
        for (claimed, lost) in [(2, 2), (i64::MAX, 5)] {
            let backend = MockBackend::start(&[Reply::Reject(claimed)]).await;
            let account = export(&to_endpoint(&backend.url(), protocol), &[], 5).await;
            assert_account(&account, 5 - lost, &[("backend_refused", lost)]);
            assert!(warning_about(&backend.url(), protocol).contains("too old"));
        }
    }
}

#[tokio::test]
async fn secrets_stay_out_of_the_log_even_when_the_backend_quotes_them() {
    for protocol in PROTOCOLS {
        for variables in [&[("HEADERS", "authorization=Bearer hunter2")][..], &[]] {
            let backend = MockBackend::start(&[Reply::Unauthorised]).await;
            let url = format!("http://ann:hunter2@{}/?key=hunter2", backend.address);
            export(&to_endpoint(&url, protocol), variables, 1).await;
            let warning = warning_about(&backend.url(), protocol);
            assert!(warning.ends_with(r#"bad token\n"*** ***""#), "{warning}");
        }
    }
    assert_eq!(logged("hunter2"), [""; 0]);
}

#[tokio::test]
async fn a_dead_endpoint_is_named_once_and_its_spans_are_given_up() {
    let check = async |protocol| {
        let (_held, url) = dead_port();
        let (exporter, account) = start(&to_endpoint(&url, protocol), &[]);
        exporter.sink()(writes(2_000));
        until(|| account.to_string().contains("2000 lost")).await;
        assert_account(&account, 0, &[("backend_unavailable", 2_000)]);
        assert!(warning_about(&url, protocol).contains("Connection refused"));
    };
    tokio::join!(check(Protocol::Grpc), check(Protocol::HttpProtobuf));
}

#[tokio::test]
async fn a_request_that_times_out_is_retried() {
    for protocol in PROTOCOLS {
        let backend = MockBackend::start(&[Reply::Hang, Reply::Accept]).await;
        let options = to_endpoint(&backend.url(), protocol);
        let (exporter, account) = start(&options, &[("TIMEOUT", "500")]);
        exporter.sink()(writes(1));
        until(|| account.sent() == 1).await;
        assert!(backend.spans().len() >= 2);
    }
}

#[tokio::test]
async fn the_flush_gives_up_on_a_hanging_backend() {
    let check = async |protocol| {
        let backend = MockBackend::start(&[Reply::Hang]).await;
        let options = to_endpoint(&backend.url(), protocol);
        let account = export(&options, &[("TIMEOUT", "0")], 10_000).await;
        assert_account(&account, 0, &[("flush_timeout", 10_000)]);
        assert!(warning_about(&backend.url(), protocol).contains("no answer"));
    };
    tokio::join!(check(Protocol::Grpc), check(Protocol::HttpProtobuf));
}

#[tokio::test]
async fn a_stuck_writer_holds_up_neither_the_sink_nor_the_exit() {
    let (_release, stuck) = std::sync::mpsc::channel::<()>();
    let account = Arc::new(Account::default());
    let exporter = Exporter::in_process(Box::new(move |_| Ok(stuck.recv()?)), account.clone());
    exporter.sink()(writes(250_000));
    exporter.finish().await;

    let [(flush, queued), (full, refused)] = account.missing(Class::Lost)[..] else {
        panic!("{account}");
    };
    assert_eq!([flush.name, full.name], ["flush_timeout", "queue_full"]);
    assert!((120_000..200_000).contains(&queued), "{account}");
    assert_eq!(queued + refused, 250_000);
}

#[tokio::test]
async fn the_backend_and_the_inherited_endpoint_are_otlp_peers() {
    let (held, url) = dead_port();
    let (exporter, _) = start(&to_endpoint(&url, Protocol::Grpc), &[]);
    let env = otlp_env(&[("ENDPOINT", "http://[::1]:9")]);
    let expected = [held.local_addr().unwrap(), "[::1]:9".parse().unwrap()];
    assert_eq!(exporter.otlp_peers(&env).await, expected);
}
