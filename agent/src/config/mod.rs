//! The options of `run`, from its flags, else their variables, else a TOML file.
//!
//! The flags are the only list of options: `--ring-mib` is also `KERNSPAN_RING_MIB` and the key `ring-mib`. Each
//! value is spelled as a flag and goes through the same parser.

mod file;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};

use crate::{
    export::{self, Environment},
    supervisor,
    text::printable,
};

/// The options that a reload applies. A change to any other is named in a warning.
const RELOADED: [&str; 10] = [
    "pid",
    "cgroup",
    "all",
    "include",
    "exclude",
    "detail",
    "service-name",
    "endpoint",
    "protocol",
    "output",
];

/// These are set together: one above the file sets aside all of the file's, which could only widen it.
const TARGETS: [&str; 3] = ["pid", "cgroup", "all"];

#[derive(Debug, Args)]
#[group(skip)]
pub struct Options {
    /// Read options from this TOML file, and again on SIGHUP. A flag wins over its variable (KERNSPAN_RING_MIB for
    /// --ring-mib), and that over its key (ring-mib)
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub tracing: supervisor::Options,
    #[command(flatten)]
    pub export: export::Options,
}

/// Options spelled as flags, by their long names. One that is turned off or emptied has no words.
type Spelled = BTreeMap<String, Vec<OsString>>;

/// Where the options come from. Only the file can change.
#[derive(Clone)]
pub struct Sources {
    above_file: Spelled,
    command: Vec<OsString>,
    file: Option<PathBuf>,
    env: Environment,
}

pub struct Config {
    pub options: Options,
    /// With the file's export settings beneath the variables.
    pub env: Environment,
    spelled: Spelled,
}

impl Sources {
    /// `flags` were matched for `command`, which has all of the options or some.
    pub fn new(command: &Command, flags: &ArgMatches, env: Environment) -> Result<Self> {
        let mut sources = Self {
            above_file: Spelled::new(),
            command: Vec::new(),
            file: None,
            env,
        };
        let parser = parser();
        for option in parser.get_arguments() {
            let id = option.get_id().as_str();
            let given = command.get_arguments().any(|own| own.get_id() == id)
                && flags.value_source(id) == Some(ValueSource::CommandLine);
            let typed = given.then(|| flags.get_raw(id)).flatten();
            let Some(long) = option.get_long() else {
                sources
                    .command
                    .extend(typed.into_iter().flatten().map(Into::into));
                continue;
            };
            let variable = format!("KERNSPAN_{}", long.to_uppercase().replace('-', "_"));
            if sources.env.get(&format!("{variable}S")).is_some() {
                log::warn!("{variable}S is not read; the variable is {variable}");
            }
            let words = match (typed, sources.env.get(&variable)) {
                (Some(values), _) => spell(option, values)?,
                (None, Some(list)) if is_list(option) => {
                    let values = list.split([',', '\n']).map(str::trim);
                    spell(option, values.filter(|value| !value.is_empty())).context(variable)?
                }
                (None, Some(value)) => spell(option, [value]).context(variable)?,
                (None, None) => continue,
            };
            sources.above_file.insert(long.into(), words);
        }
        sources.file = parse(sources.above_file.values().flatten())?.config;
        Ok(sources)
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    /// Reads the file as it is now. All of it must be sound, even what a flag overrides.
    pub fn load(&self) -> Result<Config> {
        let (mut spelled, mut env) = (self.above_file.clone(), self.env.clone());
        let entries = self.file.as_deref().map(file::read).transpose()?;
        let is_given = |target: &&str| spelled.get(*target).is_some_and(|words| !words.is_empty());
        if !self.command.is_empty() || TARGETS.iter().any(is_given) {
            TARGETS
                .into_iter()
                .for_each(|target| _ = spelled.entry(target.into()).or_default());
        }
        let (parser, mut seen) = (parser(), Vec::new());
        for file::Entry { key, place, values } in entries.into_iter().flatten() {
            let option = keys(&parser).find(|option| option.get_long() == Some(&key));
            let is_export = export::FILE_SETTINGS.contains(&key.as_str());
            if option.is_none() && !is_export {
                let own = keys(&parser).filter_map(Arg::get_long);
                let mut known: Vec<_> = own.chain(export::FILE_SETTINGS).collect();
                known.sort_unstable();
                known.dedup();
                bail!(
                    "{place} is an unknown key; the keys are {}",
                    known.join(", ")
                );
            }
            ensure!(!seen.contains(&key), "{place} is set twice");
            seen.push(key.clone());
            let mut values = values.with_context(|| {
                format!("{place} must be text, a number, true, false or a list of those")
            })?;
            values.retain(|value| !value.is_empty());
            ensure!(
                values.len() <= 1 || option.is_some_and(is_list),
                "{place} takes one value, not a list"
            );
            let words = option.map(|option| spell(option, &values).context(place.clone()));
            match (words.transpose()?, values.pop()) {
                (_, Some(value)) if is_export => env.set_from_file(&key, place, value),
                (Some(words), _) => _ = spelled.entry(key).or_insert(words),
                (None, _) => {}
            }
        }
        let end = OsString::from("--");
        let words = spelled.values().flatten().chain([&end]);
        Ok(Config {
            options: parse(words.chain(&self.command))?,
            env,
            spelled,
        })
    }
}

impl Config {
    /// The options that differ from those at the start, and that a reload does not apply.
    pub fn needing_restart(&self, at_start: &Self) -> Vec<String> {
        let parser = parser();
        let fixed = keys(&parser).filter_map(|option| {
            let long = option.get_long().filter(|long| !RELOADED.contains(long))?;
            let words = |config: &Self| match config.spelled.get(long) {
                Some(words) if !words.is_empty() => words.clone(),
                _ => spell(option, option.get_default_values()).unwrap_or_default(),
            };
            (words(self) != words(at_start)).then(|| long.to_owned())
        });
        fixed.collect()
    }
}

fn parser() -> Command {
    Options::augment_args(Command::new("kernspan").no_binary_name(true))
}

fn keys(parser: &Command) -> impl Iterator<Item = &Arg> {
    let options = parser.get_arguments();
    options.filter(|option| option.get_long().is_some_and(|long| long != "config"))
}

fn is_list(option: &Arg) -> bool {
    matches!(option.get_action(), ArgAction::Append)
}

/// The flags that give `option` these values, which the parser has accepted.
fn spell(option: &Arg, values: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Vec<OsString>> {
    let mut words = Vec::new();
    for value in values {
        let mut word = OsString::from(format!("--{}", option.get_long().unwrap_or_default()));
        if option.get_action().takes_values() {
            word.extend(["=".as_ref(), value.as_ref()]);
        } else if !is_on(&value.as_ref().to_string_lossy())? {
            continue;
        }
        words.push(word);
    }
    parse(&words)?;
    Ok(words)
}

fn is_on(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => bail!("{text:?} is neither true nor false"),
    }
}

fn parse<'a>(words: impl IntoIterator<Item = &'a OsString>) -> Result<Options> {
    let matches = parser().try_get_matches_from(words);
    let options = matches.and_then(|matches| Options::from_arg_matches(&matches));
    options.map_err(|error| {
        // What follows the first paragraph is advice for a command line.
        let text = error.to_string();
        let lines = text.lines().map(str::trim).take_while(|l| !l.is_empty());
        let cause = Vec::from_iter(lines).join(" ");
        anyhow!(printable(cause.trim_start_matches("error: ")))
    })
}
