//! What `ps` and `doctor` say of a process. It is read from outside, and needs no kernel program.

use kernspan_common::context::Service;
use nix::unistd::Pid;
use procfs::process::Process;

use super::{Found, GoProgram, Inspector, Refusal, entry_point, go, memory::ProcessMemory, python};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Go,
    Python,
}

impl Language {
    /// As OpenTelemetry names its SDK.
    pub fn name(self) -> &'static str {
        match self {
            Self::Go => "Go",
            Self::Python => "Python",
        }
    }

    pub fn runtime(self) -> &'static str {
        match self {
            Self::Go => "Go",
            Self::Python => "CPython",
        }
    }
}

pub struct Examination {
    pub language: Option<Language>,
    /// The runtime's: `1.26.8`, `3.13`.
    pub version: Option<String>,
    /// The SDK of a process that can be traced.
    pub sdk: Result<Sdk, Refusal>,
}

pub struct Sdk {
    pub version: Option<String>,
    /// The service attributes of each tracer provider that was found.
    pub services: Vec<Service>,
}

impl Inspector {
    pub fn examine(&self, pid: Pid) -> Examination {
        let go_release = |version: &str| Some(version.trim_start_matches("go").to_owned());
        let (language, version, sdk) = match self.process(pid) {
            Ok(Found::Go(program)) => (
                Some(Language::Go),
                go_release(&program.binary.go_version),
                Ok(go_sdk(pid, &program)),
            ),
            Ok(Found::Python(python)) => (
                Some(Language::Python),
                Some(python.version()),
                python.sdk().map_err(Refusal::from),
            ),
            Err(refusal) => {
                let (language, version) = match &refusal {
                    Refusal::Go(go::Refusal::NoSdk { go_version }) => {
                        (Some(Language::Go), go_release(go_version))
                    }
                    Refusal::Go(_) => (Some(Language::Go), None),
                    Refusal::Python(python::Refusal::Unknown(major, minor)) => {
                        (Some(Language::Python), Some(format!("{major}.{minor}")))
                    }
                    Refusal::Python(_) => (Some(Language::Python), None),
                    _ => (None, None),
                };
                (language, version, Err(refusal))
            }
        };
        Examination {
            language,
            version,
            sdk,
        }
    }
}

fn go_sdk(pid: Pid, GoProgram { binary, file, .. }: &GoProgram) -> Sdk {
    let services = || {
        let entry = entry_point(&Process::new(pid.as_raw()).ok()?).ok()?;
        let landmarks = go::Landmarks::read(file).ok()??;
        Some(landmarks.services(&ProcessMemory(pid), &binary.layout, entry))
    };
    let version = binary.sdk_version.as_deref();
    Sdk {
        version: version.map(|version| version.trim_start_matches('v').to_owned()),
        services: services().unwrap_or_default(),
    }
}
