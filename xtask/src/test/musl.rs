//! CPython on musl, as Alpine has it: a shared `libpython`. Neither Debian nor conda-forge has such a build, so this
//! makes one from Debian's source of the system's release, unoptimised and with the modules that need no other library.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::host::Host;

/// Slow to compile, and of no use to the tests.
const LEFT_OUT: &str = "_codecs_cn _codecs_hk _codecs_iso2022 _codecs_jp _codecs_kr _codecs_tw \
                        _multibytecodec _ctypes _decimal _elementtree pyexpat audioop ossaudiodev";

pub fn cpython(host: &Host) -> Result<()> {
    host.apt_install(&["musl-tools", "make", "xz-utils"])?;
    let requirements = host.sh.read_file("tests/apps/python/requirements.txt")?;
    let sdk: Vec<_> = (requirements.lines())
        .filter(|line| line.starts_with("opentelemetry-sdk"))
        .collect();
    let contents = "CPython on musl (a minute of CPU)";
    (host.cache).folder("python-musl", contents, &sdk.join("\n"), |prefix| {
        let name = "import sys; print('python%d.%d' % sys.version_info[:2])";
        let name = cmd!(host.sh, "/usr/bin/python3 -c {name}").read()?;
        let scratch = host.sh.create_temp_dir()?;
        let _inside = host.sh.push_dir(scratch.path());
        unpack_source(host, &name)?;
        compile(host)?;
        let library = install(host, &name, prefix)?;

        // This build has no TLS, so another's pip fetches the SDK, which is pure Python.
        let pip = host.cache.root().join("python-3.13/bin/python");
        cmd!(host.sh, "{pip} -I -m pip install --quiet --no-compile")
            .args(["--target".as_ref(), &*library.join("site-packages")])
            .args(&sdk)
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .run()?;
        // Leaves the bytecode, which the tests may not write.
        let imports = "import asyncio, json, opentelemetry.sdk.trace as t; t.TracerProvider()";
        Ok(cmd!(host.sh, "{prefix}/bin/python -I -c {imports}").run()?)
    })?;
    Ok(())
}

/// Unpacks into the current folder. The lists of source packages stay there too: the system's apt has none.
fn unpack_source(host: &Host, package: &str) -> Result<()> {
    let sh = &host.sh;
    host.apt_update()?;
    let format = "deb-src $(REPO_URI) $(RELEASE) main";
    let codename = ". /etc/os-release; echo \"Codename: $VERSION_CODENAME\"";
    let codename = cmd!(sh, "sh -c {codename}").read()?;
    let archives = cmd!(sh, "apt-get indextargets --format {format} {codename}").read()?;
    let archive = (archives.lines().next()).context("apt knows no archive of this release")?;
    sh.write_file("sources.list", archive)?;
    sh.create_dir("lists/partial")?;

    let here = sh.current_dir();
    let here = here.display();
    let own = [
        format!("-oDir::Etc::SourceList={here}/sources.list"),
        format!("-oDir::State::Lists={here}/lists"),
        format!("-oDir::Cache={here}"),
        "-oDir::Etc::SourceParts=-".to_owned(),
    ];
    let apt = || cmd!(sh, "apt-get -qq").args(&own);
    apt().arg("update").run()?;
    apt().args(["source", "--download-only", package]).run()?;
    let is_upstream = |path: &PathBuf| {
        let stem = path.file_stem().unwrap_or_default();
        stem.as_encoded_bytes().ends_with(b".orig.tar")
    };
    let tarball = sh.read_dir(".")?.into_iter().find(is_upstream);
    let tarball = tarball.context("the source package has no upstream archive")?;
    Ok(cmd!(
        sh,
        "tar -xf {tarball} --strip-components=1 --exclude=*/Lib/test"
    )
    .run()?)
}

fn compile(host: &Host) -> Result<()> {
    let sh = &host.sh;
    let left_out = LEFT_OUT.split(' ');
    // `--build` makes the platform's name agree with what Debian's compiler says.
    cmd!(
        sh,
        "./configure --quiet --build=x86_64-linux-gnu --enable-shared"
    )
    .args(["--with-pkg-config=no", "--disable-test-modules"])
    .args(["CC=musl-gcc", "CFLAGS=-O0 -pipe -w", "OPT=-DNDEBUG"])
    .env("MODULE_BUILDTYPE", "static")
    .envs(left_out.map(|module| (format!("py_cv_module_{module}"), "n/a")))
    .run()?;
    // Builds the modules into the library; `setup.py` would give them glibc's headers.
    sh.copy_file("Modules/Setup.stdlib", "Modules/Setup.local")?;
    cmd!(sh, "make --silent Makefile").ignore_stdout().run()?;
    let jobs = std::thread::available_parallelism()?.to_string();
    Ok(cmd!(sh, "make --silent --jobs={jobs} pybuilddir.txt").run()?)
}

/// `make install` would spend minutes on bytecode. The result may be moved. Returns the standard library's folder.
fn install(host: &Host, name: &str, prefix: &Path) -> Result<PathBuf> {
    let sh = &host.sh;
    let bin = sh.create_dir(prefix.join("bin"))?;
    let lib = sh.create_dir(prefix.join("lib"))?;
    let library = lib.join(name);
    cmd!(
        sh,
        "musl-gcc Programs/python.o -L. -l{name} -o {bin}/python"
    )
    .arg("-Wl,-rpath,$ORIGIN/../lib")
    .run()?;
    sh.copy_file(format!("lib{name}.so.1.0"), &lib)?;
    let generated = sh.read_file("pybuilddir.txt")?;
    cmd!(sh, "cp -r Lib {library}").run()?;
    cmd!(sh, "cp -r {generated}/. {library}").run()?;
    sh.create_dir(library.join("lib-dynload"))?;
    Ok(library)
}
