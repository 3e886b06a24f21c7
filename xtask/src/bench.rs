//! `cargo xtask bench`: builds what the benchmarks need, and runs them.

use anyhow::Result;

use crate::build::Build;
use crate::host::{Host, variable};
use crate::setup;
use crate::tools::go::Go;
use crate::tools::python;

#[derive(clap::Args)]
pub struct Options {
    /// Run only one part of the benchmarks
    #[arg(long, ignore_case = true)]
    only: Option<Part>,
    /// For the servers' benchmark: --runtime, --route, --ratio, --rounds (see `-- --help`)
    #[arg(last = true, value_name = "OPTIONS")]
    driver_options: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The agent's stages, by criterion
    Stages,
    /// The cost to real servers
    Servers,
    /// The agent among processes that come and go
    Daemon,
}

pub fn run(host: &Host, options: &Options) -> Result<()> {
    setup::run(host)?;
    let wanted = |part| match options.only {
        Some(only) => only == part,
        None => part == Part::Servers || options.driver_options.is_empty(),
    };
    if wanted(Part::Servers) {
        drive(host, &options.driver_options)?;
    }
    if wanted(Part::Daemon) {
        drive(host, &["--daemon".into()])?;
    }
    if wanted(Part::Stages) {
        host.cargo()
            .args(["bench", "--locked", "--package", "kernspan-bench"])
            .run()?;
    }
    Ok(())
}

fn drive(host: &Host, driver_options: &[String]) -> Result<()> {
    host.apt_install(&["strace"])?;
    let bin = python::venv(host, "venv-bench", &["bench/apps/python/requirements.txt"])?;
    let go_server = host.cache.root().join("bench/go-server");
    eprintln!("xtask: building {}", go_server.display());
    let go = Go::find(host)?;
    go.build("bench/apps/go").arg("-o").arg(&go_server).run()?;

    let agent = match variable("KERNSPAN_BIN") {
        Some(agent) => std::path::absolute(agent)?,
        None => Build::release(host, &[])?.program("kernspan")?,
    };
    let driver = Build::release(host, &["--package", "kernspan-bench"])?;
    host.as_root("run the agent and the servers that it traces")?
        .arg(driver.program("kernspan-bench")?)
        .arg("--agent")
        .arg(agent)
        .arg("--go-server")
        .arg(go_server)
        .arg("--python")
        .arg(bin.join("python"))
        .args(driver_options)
        .run()?;
    Ok(())
}
