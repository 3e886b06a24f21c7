//! The versions that `go version -m` shows. Go's `debug/buildinfo` defines the format.

use super::elf::Image;
use super::reader::counted;
use super::{Refusal, Result};
use crate::text::printable;

const MAGIC: &[u8] = b"\xff Go buildinf:";
const HEADER_LEN: usize = 32;
const FLAGS_AT: usize = 15;
/// Set since Go 1.18: the strings follow the header.
const INLINE_STRINGS: u8 = 2;
/// Room for about 8,000 modules.
const LONGEST: u64 = 1 << 20;
const LONGEST_VERSION: usize = 100;
const SDK_MODULE: &str = "go.opentelemetry.io/otel/sdk";

pub struct BuildInfo {
    pub go_version: String,
    pub sdk_version: Option<String>,
    /// The path of the module that holds the main package.
    pub main_module: Option<String>,
}

impl BuildInfo {
    pub fn read(image: &Image) -> Result<Self> {
        const MALFORMED: Refusal = Refusal::Malformed {
            part: "build information",
        };
        let section = image.section(".go.buildinfo").ok_or(Refusal::OldGo)?;
        let len = (section.end - section.start).min(LONGEST);
        let bytes = image.reader.bytes(section.start, len)?;
        let (header, mut strings) = bytes.split_first_chunk::<HEADER_LEN>().ok_or(MALFORMED)?;
        if !header.starts_with(MAGIC) {
            return Err(MALFORMED);
        }
        if header[FLAGS_AT] & INLINE_STRINGS == 0 {
            return Err(Refusal::OldGo);
        }
        let go_version = counted(&mut strings).ok_or(MALFORMED)?;
        let modules = String::from_utf8_lossy(counted(&mut strings).unwrap_or_default());
        let main_module = modules
            .lines()
            .find_map(|line| line.strip_prefix("mod\t")?.split('\t').next());
        Ok(Self {
            main_module: main_module.map(str::to_owned),
            go_version: shown(go_version),
            sdk_version: sdk_version(&modules).map(|version| shown(version.as_bytes())),
        })
    }
}

fn shown(version: &[u8]) -> String {
    let version = &version[..version.len().min(LONGEST_VERSION)];
    printable(&String::from_utf8_lossy(version))
}

/// The SDK's version in a list of modules, or that of the module which replaces it.
fn sdk_version(modules: &str) -> Option<&str> {
    let mut rows = modules.lines().map(|line| {
        let mut columns = line.split('\t');
        [columns.next(), columns.next(), columns.next()]
    });
    let [.., required] = rows.find(|row| matches!(row, [Some("dep"), Some(SDK_MODULE), _]))?;
    match rows.next() {
        Some([Some("=>"), _, replacement]) => replacement,
        _ => required,
    }
}

#[cfg(test)]
mod tests {
    use super::sdk_version;

    const MODULES: &str = "dep\tgo.opentelemetry.io/otel/sdk/log\tv0.9.0\th1:a\n\
                           dep\tgo.opentelemetry.io/otel/sdk\tv1.48.0\th1:b\n";

    #[test]
    fn the_sdk_is_not_mistaken_for_a_module_below_it() {
        assert_eq!(sdk_version(MODULES), Some("v1.48.0"));
        assert_eq!(sdk_version(MODULES.lines().next().unwrap()), None);
    }

    #[test]
    fn a_replaced_sdk_has_its_replacements_version() {
        let modules = format!("{MODULES}=>\texample.com/fork\tv1.2.3\th1:c\n");
        assert_eq!(sdk_version(&modules), Some("v1.2.3"));
    }
}
