// Reads the environment variables of Python's hub client, with the older names that it still takes.
#include <unistd.h>

#include <cctype>

#include "text/hub/hub.h"

namespace tinyfuse {
namespace {

bool is_readable(const Path& file) {
  return ::access(file.c_str(), R_OK) == 0 && std::filesystem::is_regular_file(file);
}

bool is_switched_on(const char* variable) {
  std::string value = environment(variable).value_or("");
  for (char& c : value) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

std::optional<Path> path_from(const char* variable) {
  const std::optional<std::string> value = environment(variable);
  if (!value) return std::nullopt;
  if (value->starts_with("~/")) return environment("HOME").value_or(".") + value->substr(1);
  return *value;
}

// A libcurl that came in a wheel knows only the path of the system that built it.
Path system_certificates() {
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (is_readable(file)) return file;
  }
  return {};
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const Path caches =
      path_from("XDG_CACHE_HOME").value_or(path_from("HOME").value_or(".") / ".cache");
  const Path home = path_from("HF_HOME").value_or(caches / "huggingface");
  HubSettings settings;
  settings.endpoint = environment("HF_ENDPOINT").value_or(settings.endpoint);
  settings.cache =
      path_from("HF_HUB_CACHE").value_or(path_from("HUGGINGFACE_HUB_CACHE").value_or(home / "hub"));
  settings.token =
      environment("HF_TOKEN").value_or(environment("HUGGING_FACE_HUB_TOKEN").value_or(""));
  const Path token_file = path_from("HF_TOKEN_PATH").value_or(home / "token");
  if (settings.token.empty() && is_readable(token_file)) {
    settings.token = read_file(token_file);
  }
  std::erase_if(settings.token, [](unsigned char c) { return std::isspace(c) != 0; });
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) settings.token.clear();
  settings.certificates =
      path_from("SSL_CERT_FILE")
          .value_or(path_from("CURL_CA_BUNDLE").value_or(system_certificates()));
  settings.offline =
      is_switched_on(environment("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE");
  settings.progress = !is_switched_on("HF_HUB_DISABLE_PROGRESS_BARS");
  return settings;
}

}  // namespace tinyfuse
