use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use super::{
    backend::{MockBackend, Reply},
    *,
};

fn to_file(path: impl AsRef<Path>) -> Options {
    Options {
        output: Some(path.as_ref().into()),
        ..Options::default()
    }
}

fn to_both(path: impl AsRef<Path>, backend: &MockBackend) -> Options {
    Options {
        endpoint: Some(backend.url()),
        ..to_file(path)
    }
}

fn parse(text: &str) -> Vec<Span> {
    let requests = text.lines().map(|line| serde_json::from_str(line).unwrap());
    spans_in(&requests.collect::<Vec<_>>())
}

#[tokio::test]
async fn a_file_alone_is_private_and_nothing_goes_to_the_network() {
    let backend = MockBackend::start(&[Reply::Accept]).await;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("spans.jsonl");
    let account = export(&to_file(&path), &[("ENDPOINT", &backend.url())], 2_500).await;

    assert_account(&account, 2_500, &[]);
    assert_eq!(parse(&fs::read_to_string(&path).unwrap()).len(), 2_500);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(backend.spans(), []);
}

#[tokio::test]
async fn an_earlier_capture_is_kept_and_its_torn_line_spoils_no_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "{\"torn").unwrap();
    export(&to_file(&file), &[], 1).await;
    export(&to_file(&file), &[], 2).await;
    let text = fs::read_to_string(&file).unwrap();
    assert_eq!(parse(text.strip_prefix("{\"torn\n").unwrap()).len(), 3);
}

#[tokio::test]
async fn the_file_and_the_backend_get_the_same_spans_counted_once() {
    let backend = MockBackend::start(&[Reply::Accept]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_account(&*export(&to_both(&file, &backend), &[], 9).await, 9, &[]);
    assert_eq!(parse(&fs::read_to_string(&file).unwrap()), backend.spans());
}

#[tokio::test]
async fn a_hanging_backend_does_not_hold_up_the_file() {
    let backend = MockBackend::start(&[Reply::Hang]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let account = export(&to_both(&file, &backend), &[], 6_000).await;
    assert_account(&account, 0, &[("flush_timeout", 6_000)]);
    assert_eq!(parse(&fs::read_to_string(&file).unwrap()).len(), 6_000);
}

#[tokio::test]
async fn a_full_disk_is_counted_and_the_backend_still_served() {
    let backend = MockBackend::start(&[Reply::Accept]).await;
    let account = export(&to_both("/dev/full", &backend), &[], 2_000).await;
    assert_account(&account, 0, &[("output_failed", 2_000)]);
    assert_eq!(backend.spans().len(), 2_000);
    assert!(matches!(&logged("/dev/full")[..], [line] if line.contains("No space")));
}

#[tokio::test]
async fn an_unwritable_file_fails_at_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let options = to_file(folder.path().join("missing/spans.jsonl"));
    let error = Exporter::start(&options, &Environment::default(), Arc::default()).err();
    let message = format!("{:#}", error.unwrap());
    assert!(
        message.contains("missing/spans.jsonl\": No such file"),
        "{message}"
    );
}
