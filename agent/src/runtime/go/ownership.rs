//! What is needed to follow work from one goroutine to another: where goroutines come from, and whose the
//! connections of `net/http` are.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::Zeroable;
use kernspan_common::context::go::{BirthLayout, CodeRange, HttpLayout, MAX_SPAWNERS};

use super::elf::{Address, Image};
use super::functions::{self, Function};
use super::module::Module;
use super::types::{Kind, Value};
use super::{Refusal, Result};

/// Besides the main module, the code whose goroutines can inherit a span.
const SPAWNERS: [&str; 4] = [
    "main.",
    "golang.org/x/sync/errgroup.",
    "sync.(*WaitGroup).Go",
    "net/http.(*timeoutHandler).ServeHTTP",
];
/// Longer than any import path that the `go` command can store.
const LONGEST_MODULE: usize = 1024;

pub struct Ownership<'i> {
    pub image: &'i Image<'i>,
    pub module: &'i Module,
    pub anchor: Address,
}

impl<'i> Ownership<'i> {
    pub fn births(
        &self,
        loads_processors: Function,
        main_module: Option<&str>,
    ) -> Result<BirthLayout> {
        let (g, p) = (self.find("runtime", "g")?, self.find("runtime", "p")?);
        let p_goid_cache = p.field("goidcache")?.offset_as(Kind::Uint64)?;
        if p.field("goidcacheend")?
            .offset_as(Kind::Uint64)?
            .checked_sub(p_goid_cache)
            != Some(8)
        {
            return Err(Refusal::Missing {
                what: "a runtime.p.goidcacheend that follows goidcache".into(),
            });
        }
        let mut layout = BirthLayout {
            g_parent_goid: g.field("parentGoid")?.offset_as(Kind::Uint64)?,
            g_gopc: g.field("gopc")?.offset_as(Kind::Uintptr)?,
            g_status: g.field("atomicstatus")?.offset_as_word(4)?,
            p_goid_cache,
            all_processors: self.measure(loads_processors.first_slice(self.image)?.0)?,
            ..BirthLayout::zeroed()
        };

        let own = main_module
            .filter(|path| path.len() <= LONGEST_MODULE)
            .map(name_prefixes);
        let prefixes: Vec<_> = SPAWNERS
            .map(String::from)
            .into_iter()
            .chain(own.into_iter().flatten())
            .collect();
        let mut stretches = functions::stretches(self.image, self.module, &prefixes)?;
        // The helpers are short, and come first; so does what is left of a module that is in many pieces.
        if stretches.len() > MAX_SPAWNERS {
            let helpers =
                functions::stretches(self.image, self.module, &prefixes[1..SPAWNERS.len()])?;
            stretches.sort_by_key(|code| {
                (
                    !helpers
                        .iter()
                        .take(MAX_SPAWNERS)
                        .any(|helper| helper == code),
                    Reverse(code.end - code.start),
                )
            });
        }
        for (slot, code) in layout.spawners.iter_mut().zip(stretches) {
            *slot = self.range(code)?;
            layout.spawner_count += 1;
        }
        Ok(layout)
    }

    pub fn http(&self, has_client: bool, serve: Option<Function>) -> Result<HttpLayout> {
        let mut layout = HttpLayout::zeroed();
        if !has_client && serve.is_none() {
            return Ok(layout);
        }
        let polled = self.find("net", "netFD")?.field("pfd")?;
        layout.net_descriptor = polled.field("Sysfd")?.offset_as(Kind::Int)?;
        layout.net_poller = polled
            .field("pd")?
            .field("runtimeCtx")?
            .offset_as(Kind::Uintptr)?;
        layout.poller_descriptor = self
            .find("runtime", "pollDesc")?
            .field("fd")?
            .offset_as(Kind::Uintptr)?;
        if has_client {
            let client = self.find("net/http", "persistConn")?;
            layout.client_connection = client.field("conn")?.offset_as(Kind::Interface)?;
        }
        if let Some(serve) = serve {
            let server = self.find("net/http", "response")?.field("conn")?;
            layout.response_server = server.offset_as(Kind::Pointer)?;
            let server = server.element(Kind::Pointer)?;
            layout.server_connection = server.field("rwc")?.offset_as(Kind::Interface)?;
            layout.server_request = server.field("curReq")?.offset_as_word(8)?;
            layout.server_hijacked = server.field("hijackedv")?.offset_as(Kind::Bool)?;
            layout.serve = self.range(serve.code())?;
        }
        Ok(layout)
    }

    fn find(&self, package: &str, name: &str) -> Result<Value<'i>> {
        Value::find(self.image, self.module, package, name)
    }

    fn range(&self, code: Range<u64>) -> Result<CodeRange> {
        Ok(CodeRange {
            start: self.measure(code.start)?,
            length: code.end.wrapping_sub(code.start) as u32,
        })
    }

    fn measure(&self, address: u64) -> Result<i32> {
        i32::try_from(address.wrapping_sub(self.anchor.0).cast_signed()).map_err(|_| {
            Refusal::Malformed {
                part: "code, over 2 GiB long,",
            }
        })
    }
}

/// How the names of a module's functions start: in its own package, and in those below. The linker escapes a dot
/// in the last part of a package's path (`cmd/internal/objabi/path.go`).
fn name_prefixes(module: &str) -> [String; 2] {
    let (head, last) = module.split_at(module.rfind('/').unwrap_or(0));
    [
        format!("{head}{}.", last.replace('.', "%2e")),
        format!("{module}/"),
    ]
}

#[cfg(test)]
mod tests {
    use super::name_prefixes;

    #[test]
    fn a_modules_functions_are_named_as_the_linker_names_them() {
        assert_eq!(
            name_prefixes("example.com/shop.v2"),
            ["example.com/shop%2ev2.", "example.com/shop.v2/"]
        );
        assert_eq!(name_prefixes("shop"), ["shop.", "shop/"]);
    }
}
