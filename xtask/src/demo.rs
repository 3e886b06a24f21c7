//! `cargo xtask demo`: two small services under load, traced by `kernspan watch`.

use anyhow::Result;
use xshell::cmd;

use crate::build::Build;
use crate::host::Host;
use crate::setup;
use crate::tools::python;

pub fn run(host: &Host) -> Result<()> {
    setup::run(host)?;
    let bin = python::venv(host, "venv-demo", &["xtask/demo/requirements.txt"])?;
    let agent = Build::release(host, &[])?.program("kernspan")?;

    eprintln!(
        "xtask: placing 200 orders with the services in xtask/demo, which sample one in 50.\n\
         xtask: they use only the OpenTelemetry SDK; the system calls come from kernspan."
    );
    let user = cmd!(host.sh, "id --user").read()?;
    let group = cmd!(host.sh, "id --group").read()?;
    host.as_root("run the agent")?
        .arg(agent)
        .args(["watch", "--"])
        // The services need no root.
        .args(["setpriv", "--clear-groups"])
        .args(["--reuid", &user, "--regid", &group])
        .arg(bin.join("python"))
        .arg("xtask/demo/shop.py")
        .run()?;
    Ok(())
}
