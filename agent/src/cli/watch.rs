//! `kernspan watch`: receive the application's spans, and draw them with the kernel's.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    process::ExitCode,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use nix::{sys::signal, unistd::Pid};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal as on_signal},
    task::JoinSet,
};

use crate::{
    account::Account,
    export::{Environment, Exporter, detached},
    supervisor::{self, Plan, Wiring},
    view::Viewer,
};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const OTLP_PORTS: [u16; 2] = [4317, 4318];
const DELAY_VARIABLE: &str = "OTEL_BSP_SCHEDULE_DELAY";
const DEFAULT_SDK_DELAY: Duration = Duration::from_secs(5);
const SHORT_SDK_DELAY: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
#[command(mut_group("target", |group| group.required(true)))]
pub struct Args {
    #[command(flatten)]
    tracing: supervisor::Options,

    /// Receive OTLP (gRPC and HTTP) on this loopback address or port; repeatable
    /// [default: a free port with a command, else 4317 and 4318]
    #[arg(long, value_name = "ADDR", value_parser = loopback_address)]
    listen: Vec<SocketAddr>,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    let env = Environment::of_process();
    let has_command = !args.tracing.command.is_empty();
    let viewer = Viewer::new(if has_command {
        command_delay(&env)
    } else {
        DEFAULT_SDK_DELAY
    });

    let mut servers = JoinSet::new();
    let mut addresses = Vec::new();
    for address in wanted_addresses(args.listen, has_command) {
        let listener = bind(address).await?;
        addresses.push(listener.local_addr()?);
        servers.spawn(viewer.clone().serve(listener));
    }
    let listed: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    log::info!("receiving OTLP (gRPC and HTTP) on {}", listed.join(" and "));

    let (keep_drawing, stop) = mpsc::channel();
    let drawing = viewer.clone();
    let drawn = detached("draw", move || {
        // With nowhere to draw, stop as if asked to.
        drawing.draw_until(&stop).inspect_err(|_| {
            if stop.try_recv() == Err(mpsc::TryRecvError::Empty) {
                let _ = signal::kill(Pid::this(), signal::SIGTERM);
            }
        })
    });

    let account = Arc::new(Account::default());
    let receiving = viewer.clone();
    let exporter = Exporter::in_process(
        Box::new(move |request| {
            receiving.accept(request);
            Ok(())
        }),
        Arc::clone(&account),
    );
    let wiring = Wiring {
        sink: exporter.sink(),
        account: Arc::clone(&account),
        command_env: command_env(addresses[0], &env),
        otlp_peers: addresses,
        reloads: None,
    };
    let status = supervisor::trace(Plan::check(args.tracing, None)?, wiring).await?;
    exporter.finish().await;
    drop(keep_drawing);
    finish_drawing(drawn).await?;
    if let dropped @ 1.. = viewer.dropped() {
        log::warn!("{dropped} spans were not drawn: they came faster than the output took them");
    }
    log::info!("{account}");
    Ok(status)
}

/// A pager may hold the last traces for as long as it likes, but a signal still ends the wait.
async fn finish_drawing(
    drawn: impl Future<Output = Option<std::io::Result<()>>>,
) -> anyhow::Result<()> {
    let mut interrupt = on_signal(SignalKind::interrupt())?;
    let mut terminate = on_signal(SignalKind::terminate())?;
    let drawn = tokio::select! {
        drawn = drawn => drawn.context("the drawing thread failed")?,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    };
    match drawn {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

fn loopback_address(text: &str) -> anyhow::Result<SocketAddr> {
    let text = text.trim().to_lowercase();
    let text = text.trim_start_matches("http://").trim_end_matches('/');
    let port = text.trim_start_matches("localhost").trim_start_matches(':');
    let address = match port.parse() {
        Ok(port) => SocketAddr::new(LOOPBACK, port),
        Err(_) => {
            (text.parse().ok()).context("use a port, or an address such as 127.0.0.1:4318")?
        }
    };
    ensure!(
        address.ip().is_loopback(),
        "the receiver has no authentication, so it listens on loopback only"
    );
    Ok(address)
}

/// Never empty.
fn wanted_addresses(given: Vec<SocketAddr>, has_command: bool) -> Vec<SocketAddr> {
    match (given.is_empty(), has_command) {
        (false, _) => given,
        (true, true) => vec![(LOOPBACK, 0).into()],
        (true, false) => OTLP_PORTS.map(|port| (LOOPBACK, port).into()).into(),
    }
}

async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse => bail!(
            "cannot listen on {address}: it is in use. If a collector is there, `kernspan run` \
             sends to it; else choose another port with --listen"
        ),
        other => other.with_context(|| format!("cannot listen on {address}")),
    }
}

fn command_delay(env: &Environment) -> Duration {
    env.get(DELAY_VARIABLE).map_or(SHORT_SDK_DELAY, |millis| {
        millis
            .parse()
            .map_or(DEFAULT_SDK_DELAY, Duration::from_millis)
    })
}

/// Points the command's exporter at `address`, whichever protocol it speaks.
fn command_env(address: SocketAddr, env: &Environment) -> Vec<(String, Option<String>)> {
    let mut set = vec![
        ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{address}")),
        ("OTEL_EXPORTER_OTLP_INSECURE", "true".into()),
        ("OTEL_TRACES_EXPORTER", traces_exporter(env)),
    ];
    if env.get(DELAY_VARIABLE).is_none() {
        set.push((DELAY_VARIABLE, SHORT_SDK_DELAY.as_millis().to_string()));
    }
    // Python's exporters would send even loopback traffic to a proxy.
    let proxies = ["http_proxy", "https_proxy", "all_proxy", "grpc_proxy"];
    let either_case = |name: &str| env.get(name).or_else(|| env.get(&name.to_uppercase()));
    if proxies.into_iter().any(|name| either_case(name).is_some()) {
        let exempt = match either_case("no_proxy") {
            Some("*") => "*".into(),
            Some(others) => format!("{others},{}", address.ip()),
            None => address.ip().to_string(),
        };
        set.extend([("no_proxy", exempt.clone()), ("NO_PROXY", exempt)]);
    }
    // The protocol stays: it picks an exporter that the application has, and all are served.
    let in_the_way = env.names().filter(|name| {
        name.starts_with("OTEL_EXPORTER_OTLP_")
            && !name.ends_with("_PROTOCOL")
            && set.iter().all(|(kept, _)| kept != name)
    });
    let mut changes: Vec<_> = in_the_way.map(|name| (name.into(), None)).collect();
    changes.extend(set.into_iter().map(|(k, value)| (k.into(), Some(value))));
    changes
}

/// An inherited choice stays if it includes OTLP, which Python also calls `otlp_proto_http`.
fn traces_exporter(env: &Environment) -> String {
    let inherited = env.get("OTEL_TRACES_EXPORTER");
    let with_otlp = inherited.filter(|names| names.contains("otlp"));
    with_otlp.unwrap_or("otlp").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The changes for a command that inherits `variables`: `NAME=value`, or `-NAME`.
    fn changes(variables: &[(&str, &str)]) -> Vec<String> {
        let env = variables.iter().copied().collect();
        let show = |(name, value)| match value {
            Some(value) => format!("{name}={value}"),
            None => format!("-{name}"),
        };
        let changes = command_env((LOOPBACK, 5000).into(), &env);
        changes.into_iter().map(show).collect()
    }

    #[test]
    fn inherited_settings_give_way_but_for_the_protocol() {
        let inherited = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://a.test"),
            ("OTEL_EXPORTER_OTLP_HEADERS", "key=secret"),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
            ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "https://b.test"),
            ("OTEL_TRACES_EXPORTER", "none"),
        ];
        let expected = [
            "-OTEL_EXPORTER_OTLP_HEADERS",
            "-OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
            "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:5000",
            "OTEL_EXPORTER_OTLP_INSECURE=true",
            "OTEL_TRACES_EXPORTER=otlp",
            "OTEL_BSP_SCHEDULE_DELAY=200",
        ];
        assert_eq!(changes(&inherited), expected);
    }

    #[test]
    fn the_users_batch_delay_is_kept_and_waited_for() {
        let inherited = [(DELAY_VARIABLE, "9000")];
        assert!(!changes(&inherited).concat().contains(DELAY_VARIABLE));
        let delay = command_delay(&inherited.into_iter().collect());
        assert_eq!(delay, Duration::from_secs(9));
    }

    #[test]
    fn the_receiver_is_exempted_from_a_proxy() {
        let changes = changes(&[("HTTP_PROXY", "http://a.test"), ("no_proxy", "b.test")]);
        assert!(changes.contains(&"no_proxy=b.test,127.0.0.1".into()));
    }

    #[test]
    fn an_address_may_be_typed_in_any_usual_way_but_must_be_loopback() {
        for text in ["80", ":80", " LocalHost:80", "http://127.0.0.1:80/"] {
            assert_eq!(loopback_address(text).unwrap(), (LOOPBACK, 80).into());
        }
        assert!(loopback_address("[::1]:80").is_ok());
        for text in ["0.0.0.0:80", "[::]:80", "a.test:80", "70000", ""] {
            assert!(loopback_address(text).is_err(), "{text}");
        }
    }

    #[tokio::test]
    async fn a_taken_port_is_named_with_the_mend() {
        let holder = bind((LOOPBACK, 0).into()).await.unwrap();
        let address = holder.local_addr().unwrap();
        let message = bind(address).await.unwrap_err().to_string();
        assert!(message.contains(&format!("{address}: it is in use")));
        assert!(message.contains("--listen"));
    }
}
