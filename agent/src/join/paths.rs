//! Makes a call's subject from the names that the kernel has sent and the call's own argument.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use kernspan_common::record::{self, Name, NameForm, SubjectKind};

use super::{Subject, recent::Recent};

/// Stands where part of a path is missing.
const CUT: &str = "…";

#[derive(Default)]
pub struct Paths {
    names: Recent<u64, Arc<str>, { 2 << 20 }>,
}

impl Paths {
    pub fn learn(&mut self, name: &Name, text: &[u8]) {
        let cut = name.cut != 0;
        let text = match name.form {
            NameForm::WALK => Some(from_walk(text, cut)),
            NameForm::UNIX => Some(from_unix_address(text)),
            _ => self.argument((name.base != 0).then_some(name.base), text, cut),
        };
        if let Some(text) = text {
            self.names.insert(name.id, text.as_str().into(), text.len());
        }
    }

    /// `None` if a name that it needs is not known.
    pub fn subject(
        &mut self,
        subject: &record::Subject,
        tail: &[u8],
        cut: bool,
    ) -> Option<Subject> {
        let id = subject.words[0];
        let peer = |address: IpAddr| {
            Subject::Peer(SocketAddr::new(address.to_canonical(), subject.port as u16))
        };
        Some(match subject.kind {
            kind if !tail.is_empty() => Subject::File(
                self.argument((kind == SubjectKind::FILE).then_some(id), tail, cut)?
                    .into(),
            ),
            SubjectKind::FILE => Subject::File(self.names.get(id)?),
            SubjectKind::UNIX => Subject::UnixPeer(self.names.get(id)?),
            SubjectKind::IPV4 => peer((id as u32).to_ne_bytes().into()),
            SubjectKind::IPV6 => peer(bytemuck::must_cast::<_, [u8; 16]>(subject.words).into()),
            _ => Subject::None,
        })
    }

    /// `..` stays as it is: only the kernel knows whether a link came before it.
    fn argument(&mut self, directory: Option<u64>, text: &[u8], cut: bool) -> Option<String> {
        let text = String::from_utf8_lossy(text);
        let mut path = if text.starts_with('/') {
            text.into_owned()
        } else {
            let directory = directory.map_or(Some(CUT.into()), |id| self.names.get(id))?;
            join(
                directory.trim_end_matches('/'),
                text.split('/').filter(|&part| part != "."),
            )
        };
        if cut {
            path.push_str(CUT);
        }
        Some(path)
    }
}

fn from_walk(text: &[u8], cut: bool) -> String {
    join(
        if cut { CUT } else { "" },
        String::from_utf8_lossy(text).rsplit('\0'),
    )
}

fn join<'a>(start: &str, parts: impl Iterator<Item = &'a str>) -> String {
    let path: String = std::iter::once(start)
        .chain(
            parts
                .filter(|part| !part.is_empty())
                .flat_map(|part| ["/", part]),
        )
        .collect();
    if path.is_empty() { "/".into() } else { path }
}

/// A path ends at its first zero byte; an abstract name starts with one.
fn from_unix_address(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    match text.split_once('\0') {
        Some(("", name)) => format!("@{}", name.trim_end_matches('\0').replace('\0', "@")),
        Some((path, _)) => path.into(),
        None => text.into(),
    }
}
