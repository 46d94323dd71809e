// `yonder vars`.

#include <algorithm>
#include <filesystem>
#include <map>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/folder.h"
#include "client/cli/inputs.h"
#include "client/cli/text.h"
#include "proto/wire.h"
#include "yonder/npy.h"

namespace yonder::cli {
namespace {

namespace fs = std::filesystem;

// Percent-encodes whatever would leave the folder, hide the file or garble a listing.
std::string FileNameOf(std::string_view name) {
  std::string file;
  for (const char c : name) {
    if (c == '/' || c == '\\' || c == '%' || absl::ascii_iscntrl(c) || (c == '.' && file.empty())) {
      absl::StrAppendFormat(&file, "%%%02X", c);
    } else {
      file.push_back(c);
    }
  }
  return file + ".npy";
}

std::string NameOfFile(const fs::path& path) {
  const std::string stem = (path.extension() == ".npy" ? path.stem() : path.filename()).string();
  std::string name;
  for (size_t at = 0; at < stem.size(); ++at) {
    std::string byte;
    if (stem[at] == '%' && absl::HexStringToBytes(stem.substr(at + 1, 2), &byte) && !byte.empty()) {
      name += byte;
      at += 2;
    } else {
      name += stem[at];
    }
  }
  return name;
}

std::string Title(const Scope& scope) {
  return absl::StrCat(scope.container.value_or("").empty()
                          ? "the default container"
                          : "container " + Quoted(*scope.container),
                      scope.owner.empty() ? "" : " of " + Quoted(scope.owner));
}

// The variables that the options name, or else all of the container's. Never none.
absl::StatusOr<std::vector<VariableInfo>> Select(const Client& client, const VarsOptions& options) {
  YONDER_ASSIGN_OR_RETURN(auto all, client.ListVariables(options.scope.container.value_or("")));
  // The listing includes the containers of that name which others have shared.
  std::erase_if(all, [&](const auto& info) { return info.variable.owner != options.scope.owner; });

  std::vector<VariableInfo> named;
  for (const std::string& name : options.names) {
    const auto found =
        std::ranges::find(all, name, [](const auto& info) { return info.variable.name; });
    if (found == all.end()) {
      return absl::NotFoundError(
          absl::StrCat(Title(options.scope), " has no variable ", Quoted(name)));
    }
    named.push_back(*found);
  }
  if (all.empty()) {
    return absl::NotFoundError(absl::StrCat(
        Title(options.scope), " has no variables; `yonder vars` lists the containers that do"));
  }
  return named.empty() ? all : named;
}

// The files to load, by variable name.
absl::StatusOr<std::map<std::string, fs::path>> FindFiles(const VarsOptions& options) {
  std::vector<fs::path> files;
  for (const std::string& path : options.paths) {
    std::error_code error;
    const bool is_folder = fs::is_directory(fs::status(path, error));
    const size_t before = files.size();
    if (is_folder) {
      for (fs::directory_iterator entry(path, error), end; !error && entry != end;
           entry.increment(error)) {
        const fs::path& file = entry->path();
        if (file.extension() == ".npy" && !file.filename().string().starts_with('.'))
          files.push_back(file);
      }
    } else {
      files.emplace_back(path);
    }
    if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + path);
    if (files.size() == before) return absl::NotFoundError(path + " holds no .npy files");
  }

  std::map<std::string, fs::path> named;
  for (const fs::path& file : files) {
    const std::string name = options.name.empty() ? NameOfFile(file) : options.name;
    if (wire::Presentable(name, name.size()) != name) {
      return absl::InvalidArgumentError(
          absl::StrCat("the name for ", file.string(), " is not UTF-8; give another with --name"));
    }
    if (const auto [other, added] = named.emplace(name, file); !added) {
      return absl::InvalidArgumentError(absl::StrCat(other->second.string(), " and ", file.string(),
                                                     " would both be variable ", Quoted(name)));
    }
  }
  return named;
}

// Announces each variable before it is moved, with the share of all bytes that is done.
class Progress {
 public:
  explicit Progress(std::string_view verb) : verb_(verb) {}

  void Expect(uint64_t bytes) {
    sizes_.push_back(bytes);
    total_ += bytes;
  }

  void Next(std::string_view name) {
    const uint64_t bytes = sizes_[started_++];
    Note(absl::StrFormat("[%d/%d, %d%%] %s %s, %s", started_, sizes_.size(),
                         100 * done_ / std::max<uint64_t>(total_, 1), verb_, Quoted(name),
                         HumanBytes(bytes)));
    done_ += bytes;
  }

 private:
  std::string_view verb_;
  std::vector<uint64_t> sizes_;
  uint64_t total_ = 0;
  size_t started_ = 0;
  uint64_t done_ = 0;
};

absl::Status Save(const Stream& stream, const Variable& variable, const fs::path& folder) {
  YONDER_ASSIGN_OR_RETURN(const Tensor value, stream.Read(variable).Download().Await());
  return WriteNpy(folder / FileNameOf(variable.name), value);
}

}  // namespace

absl::Status ListVariables(const Context& context, const VarsOptions& options) {
  YONDER_ASSIGN_OR_RETURN(const Client client, context.Connect());
  YONDER_ASSIGN_OR_RETURN(const auto variables, client.ListVariables(options.scope.container));
  Rows rows = {{"NAME", "CONTAINER", "OWNER", "SHAPE", "SIZE", "DEVICE", "STATE"}};
  for (const VariableInfo& info : variables) {
    const Variable& variable = info.variable;
    if (!options.scope.owner.empty() && variable.owner != options.scope.owner) continue;
    rows.push_back({variable.name, variable.container.empty() ? "-" : variable.container,
                    variable.owner.empty() ? "you" : variable.owner,
                    info.shape ? info.shape->ToString() : "-", HumanBytes(info.bytes),
                    absl::StrCat(info.device), info.status.ok() ? "ok" : info.status.ToString()});
  }
  return Print(Table(rows));
}

absl::Status SaveVariables(const Context& context, const VarsOptions& options) {
  YONDER_ASSIGN_OR_RETURN(const Client client, context.Connect());
  YONDER_ASSIGN_OR_RETURN(const auto variables, Select(client, options));
  YONDER_RETURN_IF_ERROR(MakeFolder(options.folder));
  Progress progress("saving");
  for (const VariableInfo& info : variables) progress.Expect(info.bytes);

  // One variable that has lost its value must not cost the rest their copies.
  const Stream stream = client.NewStream();
  size_t failures = 0;
  absl::StatusCode code = absl::StatusCode::kOk;
  for (const VariableInfo& info : variables) {
    progress.Next(info.variable.name);
    const absl::Status saved = Save(stream, info.variable, options.folder);
    if (saved.ok()) continue;
    if (absl::IsUnavailable(saved) || !context.watchdog.Reason().ok()) return saved;
    ReportError(saved);
    code = saved.code();
    ++failures;
  }
  if (failures > 0) {
    return {code, absl::StrCat(failures, " of ", Count(variables.size(), "variable"),
                               " could not be saved")};
  }
  return Print(absl::StrCat("saved ", Count(variables.size(), "variable"), " to ",
                            Printable(options.folder), "\n"));
}

absl::Status LoadVariables(const Context& context, const VarsOptions& options) {
  YONDER_ASSIGN_OR_RETURN(const auto files, FindFiles(options));
  Progress progress("loading");
  for (const auto& [name, path] : files) {
    std::error_code error;  // A pipe has no size.
    const uintmax_t bytes = fs::file_size(path, error);
    progress.Expect(error ? 0 : bytes);
  }

  YONDER_ASSIGN_OR_RETURN(const Client client, context.Connect());
  const Stream stream = client.NewStream(options.device);
  for (const auto& [name, path] : files) {
    progress.Next(name);
    YONDER_ASSIGN_OR_RETURN(Tensor value, ReadWithTypeOption(path, options.void_type));
    YONDER_RETURN_IF_ERROR(
        stream.Assign(options.scope.Named(name), stream.Upload(std::move(value))).Await());
  }
  return Print(absl::StrCat("loaded ", Count(files.size(), "variable"), " into ",
                            Title(options.scope), "\n"));
}

absl::Status DeleteVariables(const Context& context, const VarsOptions& options) {
  YONDER_ASSIGN_OR_RETURN(const Client client, context.Connect());
  YONDER_ASSIGN_OR_RETURN(const auto variables, Select(client, options));
  const Stream stream = client.NewStream();
  for (const VariableInfo& info : variables) stream.Delete(info.variable);
  YONDER_RETURN_IF_ERROR(stream.Synchronize().Await());
  return Print(absl::StrCat("deleted ", Count(variables.size(), "variable"), "\n"));
}

absl::Status ShareVariables(const Context& context, const VarsOptions& options) {
  YONDER_ASSIGN_OR_RETURN(const Client client, context.Connect());
  return client.ShareContainer(options.scope.container.value_or(""), options.readers);
}

}  // namespace yonder::cli
