// Checks a file against its etag, with OpenSSL's hashes.
#include "text/hub/etag.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "support/error.h"
#include "support/io/input_file.h"

namespace tinyfuse {

bool matches_etag(const Path& file, const std::string& etag) {
  const bool is_git = etag.size() == 40;
  const bool is_hex = etag.find_first_not_of("0123456789abcdef") == std::string::npos;
  if (!is_hex || (!is_git && etag.size() != 64)) return true;

  const auto require = [&](bool has_worked) {
    if (!has_worked) fail("{}: OpenSSL cannot hash it", file.string());
  };
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require(state && EVP_DigestInit(state.get(), is_git ? EVP_sha1() : EVP_sha256()) == 1);
  const auto add = [&](std::string_view bytes) {
    require(EVP_DigestUpdate(state.get(), bytes.data(), bytes.size()) == 1);
  };
  const InputFile input(file);
  if (is_git) add(fmt::format("blob {}{}", input.size(), '\0'));
  input.for_each_block(0, input.size(), add);
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  require(EVP_DigestFinal(state.get(), digest.data(), nullptr) == 1);
  return fmt::format("{:02x}", fmt::join(digest, "")).starts_with(etag);
}

}  // namespace tinyfuse
