//! OTLP/JSON in a file, a request a line.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;

pub struct OutputFile {
    path: PathBuf,
    file: File,
    line: Vec<u8>,
}

impl OutputFile {
    /// Appends, so that a restart or a mistyped command destroys no earlier capture.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let mut options = File::options();
        let opened = options.append(true).create(true).mode(0o600).open(path);
        let mut file = opened.with_context(|| cannot_write(path))?;
        let end_line = |file: &mut File| match ends_mid_line(path) {
            Ok(true) => file.write_all(b"\n"),
            _ => Ok(()),
        };
        alone(&mut file, end_line).with_context(|| cannot_write(path))?;
        Ok(Self {
            path: path.into(),
            file,
            line: Vec::new(),
        })
    }

    pub fn write(&mut self, request: &ExportTraceServiceRequest) -> anyhow::Result<()> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, request)?;
        self.line.push(b'\n');
        alone(&mut self.file, |file| append(file, &self.line))
            .with_context(|| cannot_write(&self.path))
    }
}

fn append(file: &mut File, line: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all(line).inspect_err(|_| {
        // Half a line would spoil the next one too. Pipes and devices cannot take it back.
        let _ = file.set_len(length);
    })
}

/// After a reload, the old writer and the new share a file for a moment. One that cannot be locked is still written.
fn alone(file: &mut File, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let _ = file.lock();
    let outcome = write(file);
    let _ = file.unlock();
    outcome
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the output file {path:?}")
}

/// Whether an earlier writer was killed in the middle of a line.
fn ends_mid_line(path: &Path) -> io::Result<bool> {
    let metadata = path.metadata()?;
    let mut last = *b"\n";
    if metadata.is_file() && metadata.len() > 0 {
        File::open(path)?.read_exact_at(&mut last, metadata.len() - 1)?;
    }
    Ok(last != *b"\n")
}
