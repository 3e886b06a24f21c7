//! Tools and test applications, kept outside the checkout so that a fresh clone reuses them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host::variable;

pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let root = variable("KERNSPAN_CACHE")
            .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("kernspan")))
            .or_else(|| Some(variable("HOME")?.join(".cache/kernspan")))
            .context("HOME is not set: name a cache folder in KERNSPAN_CACHE")?;
        Self::at(&root)
    }

    fn at(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root)?;
        fs::create_dir_all(root.join("stamps")).with_context(|| {
            let root = root.display();
            format!("cannot create the cache {root}: name another folder in KERNSPAN_CACHE")
        })?;
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder `name`, which `fill` makes anew unless it was last made, to the end, from the
    /// same `recipe`. It is filled in place, since Python environments cannot be moved.
    pub fn folder(
        &self,
        name: &str,
        contents: &str,
        recipe: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.root.join(name);
        let stamp = self.root.join("stamps").join(name);
        // Two checkouts may want the same folder at once.
        let lock = File::options().append(true).create(true).open(&stamp);
        let lock = lock.with_context(|| format!("cannot write {}", stamp.display()))?;
        lock.lock()?;
        if folder.exists() && fs::read(&stamp)? == recipe.as_bytes() {
            return Ok(folder);
        }

        let task = format!("installing {contents} in {}", folder.display());
        eprintln!("xtask: {task}");
        fs::write(&stamp, "")?;
        empty(&folder).and_then(|()| fill(&folder)).context(task)?;
        fs::write(&stamp, recipe)?;
        Ok(folder)
    }
}

fn empty(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir(folder)?)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    /// Asks for one folder, and says whether it had to be filled.
    fn fills(cache: &Cache, recipe: &str) -> bool {
        let mut filled = false;
        let fill = |folder: &Path| {
            filled = true;
            assert_eq!(fs::read_dir(folder)?.count(), 0);
            Ok(fs::write(folder.join("file"), recipe)?)
        };
        cache.folder("tool", "a tool", recipe, fill).unwrap();
        filled
    }

    #[test]
    fn a_folder_is_filled_again_only_if_its_recipe_changed_or_it_is_gone() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(root.path()).unwrap();
        assert!(fills(&cache, "1"));
        assert!(!fills(&cache, "1"));
        assert!(fills(&cache, "2"));
        fs::remove_dir_all(root.path().join("tool")).unwrap();
        assert!(fills(&cache, "2"));
    }

    #[test]
    fn an_interrupted_install_starts_over() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(root.path()).unwrap();
        assert!(fills(&cache, "1"));
        let interrupted = cache.folder("tool", "a tool", "2", |folder| {
            fs::write(folder.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(interrupted.is_err());
        assert!(fills(&cache, "1"));
    }
}
