//! Where and how to send, from the flags and the standard `OTEL_EXPORTER_OTLP_*` variables.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ValueEnum;
use percent_encoding::percent_decode_str;
use reqwest::{
    Url,
    header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue},
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::text::printable;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Stands in for a timeout of 0, which the specification reads as no limit.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// The keys of the configuration file that stand beneath an `OTEL_EXPORTER_OTLP_*` variable of that name.
pub const FILE_SETTINGS: [&str; 9] = [
    "endpoint",
    "protocol",
    "headers",
    "timeout",
    "compression",
    "insecure",
    "certificate",
    "client-certificate",
    "client-key",
];

#[derive(Debug, Default, clap::Args)]
#[group(id = "export")]
#[command(next_help_heading = "Export")]
pub struct Options {
    /// The OTLP backend [default: OTEL_EXPORTER_OTLP_ENDPOINT, else port 4318 or 4317 of localhost]
    #[arg(long, value_name = "URL")]
    pub endpoint: Option<String>,

    /// How to talk to it [default: OTEL_EXPORTER_OTLP_PROTOCOL, else http/protobuf]
    #[arg(long, ignore_case = true)]
    pub protocol: Option<Protocol>,

    /// Append OTLP/JSON to FILE; without --endpoint, no span goes to the network
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Protocol {
    Grpc,
    #[value(name = "http/protobuf")]
    HttpProtobuf,
}

#[derive(Clone, Copy)]
pub enum Signal {
    Traces,
    Metrics,
}

impl Signal {
    fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
        }
    }
}

/// Environment variables, trimmed; an empty one is unset.
#[derive(Clone, Default)]
pub struct Environment {
    variables: BTreeMap<String, String>,
    /// By the end of the variable's name: the place in the configuration file, and the value.
    from_file: BTreeMap<String, (String, String)>,
}

impl Environment {
    pub fn of_process() -> Self {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os();
        variables.map(|(k, v)| (lossy(k), lossy(v))).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.variables.get(name)?.trim();
        (!value.is_empty()).then_some(value)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.variables.keys().map(String::as_str)
    }

    /// `key` is one of [`FILE_SETTINGS`].
    pub fn set_from_file(&mut self, key: &str, place: String, value: String) {
        let setting = key.to_uppercase().replace('-', "_");
        self.from_file.insert(setting, (place, value));
    }

    pub(super) fn file_has_endpoint(&self) -> bool {
        self.from_file.contains_key("ENDPOINT")
    }

    /// As a command inherits it.
    pub(super) fn without_file(&self) -> Self {
        self.variables.clone().into_iter().collect()
    }

    /// The signal's own form of a setting, else the general one, else the file's.
    fn setting(&self, signal: Signal, setting: &str) -> Option<Variable<'_>> {
        let own = format!("{}_{setting}", signal.name().to_uppercase());
        let variable = [own.as_str(), setting].into_iter().find_map(|suffix| {
            let name = format!("OTEL_EXPORTER_OTLP_{suffix}");
            self.get(&name).map(|value| Variable { name, value })
        });
        variable.or_else(|| {
            let (name, value) = self.from_file.get(setting)?;
            Some(Variable {
                name: name.clone(),
                value,
            })
        })
    }
}

impl<T: Into<String>> FromIterator<(T, T)> for Environment {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(pairs: I) -> Self {
        let owned = pairs.into_iter().map(|(k, v)| (k.into(), v.into()));
        Self {
            variables: owned.collect(),
            from_file: BTreeMap::new(),
        }
    }
}

struct Variable<'a> {
    name: String,
    value: &'a str,
}

impl Variable<'_> {
    fn is_not(&self, expected: &str) -> anyhow::Error {
        anyhow!("{} is {:?}; use {expected}", self.name, self.value)
    }

    fn as_choice(&self, no: &str, yes: &str) -> anyhow::Result<bool> {
        match self.value.to_lowercase() {
            value if value == yes => Ok(true),
            value if value == no => Ok(false),
            _ => Err(self.is_not(&format!("{yes} or {no}"))),
        }
    }

    /// The contents of the file that the variable names, which must hold a `T`.
    fn read_pem<T: PemObject>(&self, what: &str) -> anyhow::Result<Vec<u8>> {
        let Self { name, value } = self;
        let pem = std::fs::read(value).with_context(|| format!("{name}: cannot read {value:?}"))?;
        let holds_one = T::from_pem_slice(&pem).is_ok();
        ensure!(holds_one, "{name}: {value:?} holds no {what} in PEM form");
        Ok(pem)
    }
}

/// One signal's backend. It holds secrets, so it has no `Debug`; `Display` leaves them out.
pub struct Backend {
    pub url: Url,
    pub protocol: Protocol,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub gzip: bool,
    /// PEM certificates to trust in place of the system's.
    pub roots: Option<Vec<u8>>,
    pub identity: Option<Identity>,
}

/// A client's certificate chain and key, as PEM.
pub struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl Backend {
    pub fn resolve(options: &Options, env: &Environment, signal: Signal) -> anyhow::Result<Self> {
        let setting = |name| env.setting(signal, name);
        let protocol = match (options.protocol, setting("PROTOCOL")) {
            (Some(protocol), _) => protocol,
            (None, Some(variable)) => Protocol::from_str(variable.value, true)
                .map_err(|_| variable.is_not("grpc or http/protobuf"))?,
            (None, None) => Protocol::HttpProtobuf,
        };
        let mut url = endpoint(options, env, signal, protocol)?;
        let mut headers = setting("HEADERS").map_or(Ok(HeaderMap::new()), parse_headers)?;
        move_credentials(&mut url, &mut headers)?;
        let mut backend = Self {
            url,
            protocol,
            headers,
            timeout: setting("TIMEOUT").map_or(Ok(DEFAULT_TIMEOUT), parse_timeout)?,
            gzip: setting("COMPRESSION").map_or(Ok(false), |v| v.as_choice("none", "gzip"))?,
            roots: None,
            identity: None,
        };
        if backend.uses_tls() {
            let roots = setting("CERTIFICATE").map(|v| v.read_pem::<CertificateDer>("certificate"));
            backend.roots = roots.transpose()?;
            backend.identity = identity(setting("CLIENT_CERTIFICATE"), setting("CLIENT_KEY"))?;
        }
        Ok(backend)
    }

    pub fn uses_tls(&self) -> bool {
        self.url.scheme() == "https"
    }

    /// Text from the backend or a library, made fit for the log: a refusal may quote a token.
    pub fn redact(&self, text: &str) -> String {
        const LONGEST: usize = 300;
        /// Blanking out a value such as `1` would only garble the message.
        const SHORTEST_SECRET: usize = 4;
        let values = self.headers.values();
        let values = values.map(|value| String::from_utf8_lossy(value.as_bytes()));
        let query = self.url.query_pairs().map(|(_, value)| value);
        let mut text = text.to_owned();
        for value in values.chain(query) {
            for word in value.split(' ').filter(|w| w.len() >= SHORTEST_SECRET) {
                text = text.replace(word, "***");
            }
        }
        printable(&text.trim().chars().take(LONGEST).collect::<String>())
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.url.origin().ascii_serialization();
        match self.protocol {
            Protocol::Grpc => write!(f, "{origin} (grpc)"),
            Protocol::HttpProtobuf => write!(f, "{origin}{} (http/protobuf)", self.url.path()),
        }
    }
}

fn endpoint(
    options: &Options,
    env: &Environment,
    signal: Signal,
    protocol: Protocol,
) -> anyhow::Result<Url> {
    const FLAG: &str = "--endpoint";
    const GENERAL: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
    let flag = options.endpoint.as_deref().map(|value| Variable {
        name: FLAG.into(),
        value: value.trim(),
    });
    let given = flag.or_else(|| env.setting(signal, "ENDPOINT"));
    let Variable { name, value } = given.unwrap_or_else(|| Variable {
        name: GENERAL.into(),
        value: match protocol {
            Protocol::Grpc => "http://localhost:4317",
            Protocol::HttpProtobuf => "http://localhost:4318",
        },
    });
    let mut text = value.to_owned();
    if protocol == Protocol::Grpc && !value.is_empty() && !value.contains('/') {
        let insecure = env.setting(signal, "INSECURE");
        let insecure = insecure.map_or(Ok(false), |v| v.as_choice("false", "true"))?;
        text.insert_str(0, if insecure { "http://" } else { "https://" });
    }
    let mut url = parse_url(&text).with_context(|| {
        if value.contains(['@', '?']) {
            format!("{name} is not a valid endpoint")
        } else {
            format!("{name} {value:?} is not a valid endpoint")
        }
    })?;
    let is_standard = name.starts_with("OTEL_EXPORTER_OTLP_");
    if protocol == Protocol::HttpProtobuf && (!is_standard || name == GENERAL) {
        let mut base = url.path().trim_end_matches('/');
        if !is_standard {
            base = base.trim_end_matches("/v1/traces");
        }
        url.set_path(&format!("{base}/v1/{}", signal.name()));
    }
    Ok(url)
}

fn parse_url(text: &str) -> anyhow::Result<Url> {
    let scheme = text.split_once("://").map(|(s, _)| s.to_lowercase());
    let known = matches!(scheme.as_deref(), Some("http" | "https"));
    ensure!(known, "it must start with http:// or https://");
    let url = Url::parse(text)?;
    // An unescaped `/` in a password would put the password in the host and path, and so in logs.
    let after_host = [Some(url.path()), url.query(), url.fragment()];
    let stray = after_host.iter().flatten().any(|part| part.contains('@'));
    ensure!(!stray, "an @ follows the host; percent-encode passwords");
    ensure!(url.port() != Some(0), "port 0 cannot be connected to");
    Ok(url)
}

/// Turns `user:password@` into a header, after which the URL's authority is safe to show.
fn move_credentials(url: &mut Url, headers: &mut HeaderMap) -> anyhow::Result<()> {
    if url.username().is_empty() && url.password().is_none() {
        return Ok(());
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let encoded = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
    let value = secret(format!("Basic {encoded}").as_bytes())?;
    headers.entry(AUTHORIZATION).or_insert(value);
    let removed = url.set_username("").and(url.set_password(None));
    removed.map_err(|()| anyhow!("the endpoint has credentials but no host"))
}

fn parse_headers(variable: Variable) -> anyhow::Result<HeaderMap> {
    let parse = |entry: &str| {
        let (name, value) = entry.split_once('=')?;
        let value: Vec<u8> = percent_decode_str(value.trim()).collect();
        Some((
            HeaderName::try_from(name.trim()).ok()?,
            secret(&value).ok()?,
        ))
    };
    let mut headers = HeaderMap::new();
    let entries = variable.value.split(',').filter(|e| !e.trim().is_empty());
    for (entry, number) in entries.zip(1..) {
        let (name, value) = parse(entry).with_context(|| {
            let name = &variable.name;
            format!("{name}: entry {number} is not a valid name=value header")
        })?;
        headers.try_append(name, value)?;
    }
    Ok(headers)
}

fn secret(bytes: &[u8]) -> anyhow::Result<HeaderValue> {
    let mut value = HeaderValue::from_bytes(bytes)?;
    value.set_sensitive(true);
    Ok(value)
}

fn parse_timeout(variable: Variable) -> anyhow::Result<Duration> {
    match variable.value.parse() {
        Ok(0) => Ok(LONGEST_TIMEOUT),
        Ok(millis) => Ok(Duration::from_millis(millis).min(LONGEST_TIMEOUT)),
        Err(_) => Err(variable.is_not("a whole number of milliseconds")),
    }
}

fn identity(chain: Option<Variable>, key: Option<Variable>) -> anyhow::Result<Option<Identity>> {
    match (chain, key) {
        (None, None) => Ok(None),
        (Some(chain), Some(key)) => Ok(Some(Identity {
            certificate: chain.read_pem::<CertificateDer>("certificate")?,
            key: key.read_pem::<PrivateKeyDer>("private key")?,
        })),
        (Some(only), None) | (None, Some(only)) => {
            let name = only.name;
            bail!("{name} is set alone; set both CLIENT_CERTIFICATE and CLIENT_KEY")
        }
    }
}
