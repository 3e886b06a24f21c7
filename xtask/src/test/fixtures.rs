//! The interpreters, applications and backend that the end-to-end tests expect in the cache.

use anyhow::Result;

use crate::host::Host;
use crate::tools::go::Go;
use crate::tools::python;

const SUPPORTED_PYTHONS: [&str; 6] = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"];

/// The tests need these only to see the agent refuse them.
const UNSUPPORTED_PYTHONS: [&str; 2] = ["3.8", "3.14t"];

/// Jaeger 2 has no `all-in-one` command, so this stays on Jaeger 1.
const JAEGER_VERSION: &str = "v1.75.0";

/// One way to build every Go test application.
struct GoVariant {
    name: &'static str,
    flags: &'static [&'static str],
    variables: &'static [(&'static str, &'static str)],
}

const STRIP: &str = "-ldflags=-s -w";

const GO_VARIANTS: [GoVariant; 8] = [
    GoVariant {
        name: "plain",
        flags: &[],
        variables: &[],
    },
    GoVariant {
        name: "stripped",
        flags: &[STRIP],
        variables: &[],
    },
    GoVariant {
        name: "pie",
        flags: &["-buildmode=pie", STRIP],
        variables: &[],
    },
    GoVariant {
        name: "cgo",
        flags: &["-tags=cgo_app", "-ldflags=-s -w -linkmode=external"],
        variables: &[("CGO_ENABLED", "1")],
    },
    GoVariant {
        name: "musl",
        flags: &["-tags=cgo_app", "-ldflags=-s -w -linkmode=external"],
        variables: &[("CGO_ENABLED", "1"), ("CC", "musl-gcc")],
    },
    GoVariant {
        name: "musl-static",
        flags: &[
            "-tags=cgo_app",
            "-ldflags=-s -w -linkmode=external -extldflags=-static",
        ],
        variables: &[("CGO_ENABLED", "1"), ("CC", "musl-gcc")],
    },
    GoVariant {
        name: "old-sdk",
        flags: &["-modfile=old-sdk.mod"],
        variables: &[],
    },
    GoVariant {
        name: "next-go",
        flags: &[STRIP],
        variables: &[("GOTOOLCHAIN", "go1.27.3")],
    },
];

pub fn pythons(host: &Host) -> Result<()> {
    for release in SUPPORTED_PYTHONS {
        python::cpython(host, release, &["tests/apps/python/requirements.txt"])?;
    }
    for release in UNSUPPORTED_PYTHONS {
        python::cpython(host, release, &[])?;
    }
    super::musl::cpython(host)
}

/// Runs every time: Go itself knows what is up to date.
pub fn go_applications(host: &Host) -> Result<()> {
    host.apt_install(&["musl-tools"])?;
    let go = Go::find(host)?;
    let folder = host.cache.root().join("go");
    eprintln!("xtask: building Go applications in {}", folder.display());
    for variant in GO_VARIANTS {
        let output = host.sh.create_dir(folder.join(variant.name))?;
        go.build("tests/apps/go")
            .args(variant.flags)
            .envs(variant.variables.iter().copied())
            .arg("-o")
            .arg(output)
            .arg("./...")
            .run()?;
    }
    Ok(())
}

/// The services in `tests/apps/services/`, their database, and strace, which witnesses their calls.
pub fn services(host: &Host) -> Result<()> {
    host.apt_install(&["strace"])?;
    python::conda_environment(
        host,
        "services",
        "PostgreSQL and CPython",
        &["postgresql=17", "python=3.13"],
        &["tests/apps/services/python/requirements.txt"],
    )?;
    let output = host.sh.create_dir(host.cache.root().join("go/services"))?;
    Go::find(host)?
        .build("tests/apps/services/go")
        .arg("-o")
        .arg(output)
        .arg("./...")
        .run()?;
    Ok(())
}

pub fn jaeger(host: &Host) -> Result<()> {
    let go = Go::find(host)?;
    let contents = format!("Jaeger {JAEGER_VERSION} (10 minutes of CPU)");
    host.cache.folder("bin", &contents, JAEGER_VERSION, |bin| {
        let scratch = host.sh.create_temp_dir()?;
        let module = scratch.path();
        let package = "github.com/jaegertracing/jaeger/cmd/all-in-one";
        go.command(module, "mod").args(["init", "scratch"]).run()?;
        go.command(module, "get")
            .args(["-tool", &format!("{package}@{JAEGER_VERSION}")])
            .run()?;
        go.build(module)
            .arg("-o")
            .arg(bin.join("jaeger-all-in-one"))
            .arg(package)
            .run()?;
        Ok(())
    })?;
    Ok(())
}
