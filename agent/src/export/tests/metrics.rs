use opentelemetry_proto::tonic::{
    common::v1::{KeyValue, any_value},
    metrics::v1::{metric::Data, number_data_point::Value::AsInt},
};

use super::{
    backend::{MockBackend, Reply, dead_port},
    *,
};
use crate::{account::Reason, export::Metrics};

async fn export_metrics(options: &Options, exporter: &str) {
    let (_exporter, account) = start(options, &[]);
    let env = Environment::from_iter([
        ("OTEL_METRICS_EXPORTER", exporter),
        ("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "x-key=metrics"),
    ]);
    let metrics = Metrics::start(options, &env, &account).await.unwrap();
    account.add_sent(12);
    account.add_folded(3);
    let doubt = Reason {
        class: Class::Withheld,
        stage: "join",
        name: "doubt",
        advice: "",
    };
    account.add_missing(doubt, 5);
    metrics.finish().await;
}

fn series(backend: &MockBackend) -> Vec<String> {
    let label = |pair: &KeyValue| match pair.value.clone().unwrap().value {
        Some(any_value::Value::StringValue(value)) => format!("{}={value}", pair.key),
        other => panic!("{other:?}"),
    };
    let last = backend.seen.lock().unwrap().metrics.pop().unwrap();
    let mut series = Vec::new();
    for metric in &last.resource_metrics[0].scope_metrics[0].metrics {
        let Some(Data::Sum(sum)) = &metric.data else {
            panic!("{metric:?}");
        };
        for point in &sum.data_points {
            let Some(AsInt(value)) = point.value else {
                panic!("{point:?}");
            };
            let mut labels: Vec<_> = point.attributes.iter().map(label).collect();
            labels.sort();
            series.push(format!("{}{{{}}} {value}", metric.name, labels.join(",")));
        }
    }
    series.sort();
    series
}

#[tokio::test]
async fn the_final_totals_go_out_with_a_zero_for_no_loss() {
    for protocol in PROTOCOLS {
        let backend = MockBackend::start(&[Reply::Accept]).await;
        export_metrics(&to_endpoint(&backend.url(), protocol), "console, OTLP").await;
        let expected = [
            "kernspan.calls.folded{} 3",
            "kernspan.lost{reason=queue_full,stage=export} 0",
            "kernspan.spans.sent{} 12",
            "kernspan.withheld{reason=doubt,stage=join} 5",
        ];
        assert_eq!(series(&backend), expected);
        assert_eq!(backend.seen.lock().unwrap().headers[0]["x-key"], "metrics");
    }
}

#[tokio::test]
async fn no_metrics_go_out_unasked() {
    let backend = MockBackend::start(&[Reply::Accept]).await;
    for exporter in ["", "none", "prometheus"] {
        export_metrics(&to_endpoint(&backend.url(), Protocol::Grpc), exporter).await;
    }
    assert_eq!(backend.seen.lock().unwrap().metrics, []);
}

#[tokio::test]
async fn a_dead_metrics_endpoint_is_named() {
    for protocol in PROTOCOLS {
        let (_held, url) = dead_port();
        export_metrics(&to_endpoint(&url, protocol), "otlp").await;
        assert_eq!(logged(&format!("cannot send metrics to {url}")).len(), 1);
    }
}
