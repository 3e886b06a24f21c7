//! The keys and values of a TOML file, each with its line.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::de::{DeTable, DeValue};

use crate::text::printable;

const SIZE_LIMIT: u64 = 1 << 20;

pub struct Entry {
    /// Spelled as a flag is.
    pub key: String,
    /// The file, the line and the key, for a message.
    pub place: String,
    /// As they would be typed after a flag; `None` for what no flag could take, such as a table.
    pub values: Option<Vec<String>>,
}

/// In the order of the file. No message quotes a line, which may hold a token.
pub fn read(path: &Path) -> Result<Vec<Entry>> {
    let name = printable(&path.to_string_lossy());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the configuration {name}"))?;
    ensure!(
        bytes.len() as u64 <= SIZE_LIMIT,
        "{name} is over 1 MiB; give a TOML file of options"
    );
    let Ok(text) = str::from_utf8(&bytes) else {
        bail!("{name} is not UTF-8; save it as that");
    };
    let text = text.trim_start_matches('\u{feff}');
    let line = |offset| 1 + text.bytes().take(offset).filter(|&b| b == b'\n').count();

    let table = DeTable::parse(text).map_err(|error| {
        let line = line(error.span().map_or(0, |span| span.start));
        anyhow!("{name}, line {line}: {}", printable(error.message()))
    })?;
    let mut pairs: Vec<_> = table.get_ref().iter().collect();
    pairs.sort_by_key(|(key, _)| key.span().start);
    let entries = pairs.into_iter().map(|(key, value)| Entry {
        key: key.get_ref().to_lowercase().replace('_', "-"),
        place: format!(
            "{name}, line {}: {}",
            line(key.span().start),
            printable(key.get_ref())
        ),
        values: match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| typed(item.get_ref())).collect(),
            single => typed(single).map(|text| vec![text]),
        },
    });
    Ok(entries.collect())
}

fn typed(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.trim().into()),
        DeValue::Integer(number) => {
            let number = i64::from_str_radix(number.as_str(), number.radix());
            number.ok().map(|number| number.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().into()),
        DeValue::Boolean(value) => Some(value.to_string()),
        DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => None,
    }
}
